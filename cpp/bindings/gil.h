// Giving up Python's lock and taking it back. Use these and not pybind11's guards, which know nothing of
// safepoints, and read the interpreter's state after it is gone.
#pragma once

#include <optional>

#include "bindings/bindings.h"
#include "core/safepoint.h"

namespace sardonyx::bindings {

// For work in the engine.
class WithoutGil {
 public:
  WithoutGil();
  ~WithoutGil();

 private:
  std::optional<Working> working_;
};

// For a call from that work to Python, on the same thread; a thread that has the GIL keeps it. This is a
// safepoint, so the caller must hold no lock but a SafepointMutex.
class WithGil {
 public:
  WithGil();
  ~WithGil();

 private:
  std::optional<Safepoint> safepoint_;
};

bool holds_gil();  // false once the interpreter is shutting down

// Drops a reference on any thread. Without the GIL that is put off, since taking it could deadlock with a
// lock that the caller holds.
void drop_reference(PyObject* object);

}  // namespace sardonyx::bindings
