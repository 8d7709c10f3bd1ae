#include "bindings/gil.h"

#include <unistd.h>
#include <unwind.h>

#include <atomic>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

namespace sardonyx::bindings {
namespace {

thread_local PyThreadState* released_state = nullptr;  // set while this thread is under WithoutGil

// References that were dropped without the GIL.
struct Orphan {
  PyObject* object;
  Orphan* next;
};
std::atomic<Orphan*> orphans;

// Py_AddPendingCall must not meet the interpreter's shutdown.
std::mutex pending_mutex;
bool is_exiting = false;

int release_orphans(void* /*unused*/) {
  for (Orphan* next = orphans.exchange(nullptr); next;) {
    const std::unique_ptr<Orphan> orphan(next);
    next = orphan->next;
    Py_DECREF(orphan->object);
  }
  return 0;
}

void take_gil() {
  PyEval_RestoreThread(std::exchange(released_state, nullptr));
  if (orphans.load(std::memory_order_relaxed)) release_orphans(nullptr);
}

[[noreturn]] void stop_for_good() {
  for (;;) pause();
}

// See the end of this file. The unwinding may meet a noexcept frame of another library before any of ours:
// RE2's under a Python operator, or PyTorch's under a feed. That calls std::terminate with no exception.
void survive_ended_threads() {
  static const std::thread::id exiting_thread = std::this_thread::get_id();
  static const std::terminate_handler previous = std::set_terminate([] {
    if (!Py_IsInitialized() && !std::current_exception() && std::this_thread::get_id() != exiting_thread) {
      stop_for_good();
    }
    previous();
    std::abort();
  });
}

void prepare_for_exit() {
  survive_ended_threads();
  const std::lock_guard lock(pending_mutex);
  is_exiting = true;
}

const Part kGilPart(0, [](py::module_& /*module*/) {
  py::module_::import("atexit").attr("register")(py::cpp_function(prepare_for_exit));
});

}  // namespace

WithoutGil::WithoutGil() : working_(std::in_place) { released_state = PyEval_SaveThread(); }

WithoutGil::~WithoutGil() {
  working_.reset();
  take_gil();
}

WithGil::WithGil() {
  if (!released_state) return;
  safepoint_.emplace();
  take_gil();
}

WithGil::~WithGil() {
  if (!safepoint_) return;
  safepoint_.reset();
  released_state = PyEval_SaveThread();
}

// After the shutdown PyGILState_Check says yes to every thread.
bool holds_gil() { return !released_state && PyGILState_Check() && Py_IsInitialized(); }

void drop_reference(PyObject* object) {
  if (holds_gil()) {
    Py_DECREF(object);
    return;
  }
  auto* orphan = new Orphan{object, nullptr};
  Orphan* first = orphans.load();
  do {
    orphan->next = first;
  } while (!orphans.compare_exchange_weak(first, orphan));
  // A thread of ours will take the GIL soon, and release it then.
  if (first || released_state) return;
  const std::lock_guard lock(pending_mutex);
  if (!is_exiting && Py_IsInitialized()) Py_AddPendingCall(release_orphans, nullptr);
}

}  // namespace sardonyx::bindings

#ifdef __linux__
// Once it is shutting down, Python before 3.14 ends any other thread that asks for the GIL, by pthread_exit.
// That can happen under any call to Python, and glibc then unwinds the stack: our destructors would drop
// references without the GIL, and a noexcept frame would abort the process. The linker has the unwinder ask
// this function about each of our frames (see --wrap in CMakeLists.txt), so the thread stops for good at the
// first, as later Pythons stop it. NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming):
// the linker sets the names.
extern "C" {
_Unwind_Reason_Code __real___gxx_personality_v0(int, _Unwind_Action, _Unwind_Exception_Class,
                                                _Unwind_Exception*, _Unwind_Context*);

_Unwind_Reason_Code __wrap___gxx_personality_v0(int version, _Unwind_Action actions,
                                                _Unwind_Exception_Class kind, _Unwind_Exception* exception,
                                                _Unwind_Context* context) {
  if (actions & _UA_FORCE_UNWIND) sardonyx::bindings::stop_for_good();
  return __real___gxx_personality_v0(version, actions, kind, exception, context);
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
#endif
