// Running a loaded model from Python.
#include "runtime/session.h"

#include <pybind11/stl.h>

#include "bindings/gil.h"
#include "bindings/objects.h"
#include "core/error.h"
#include "runtime/profile.h"

namespace sardonyx::bindings {
namespace {

// From (kind, is optional, dtype code, shape or None, inner types).
InputType input_type(py::handle fields) {
  const auto [kind, is_optional, code, shape, inner] =
      fields.cast<std::tuple<int, bool, int, std::optional<Shape>, py::list>>();
  InputType type{static_cast<ObjectKind>(kind), is_optional, code ? dtype_from_code(code) : DType::Undefined,
                 shape};
  for (const py::handle item : inner) type.inner.push_back(input_type(item));
  return type;
}

// `watch` is None, or a function that stops the run by raising.
void check_interrupt(py::handle watch) {
  const WithGil locked;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  if (!watch.is_none()) watch();
}

py::list events_of(const runtime::Profile& profile) {
  py::list events;
  for (const runtime::Event& event : profile.events) {
    events.append(py::make_tuple(event.identity, event.kernel, event.detail, event.device, event.inputs,
                                 event.outputs, py::tuple(py::cast(event.functions)),
                                 py::tuple(py::cast(event.origins)), event.start, event.duration,
                                 event.flops));
  }
  return events;
}

class PythonSession {
 public:
  // `inputs` has (type, its text, axis tags or None) for each input of the graph.
  PythonSession(const std::shared_ptr<ir::OperatorGraph>& graph, const py::list& inputs, std::string target,
                int threads, bool optimize, int precision, int64_t memory_limit, int matmul_precision)
      : session_(graph, {std::move(target), threads, optimize, static_cast<DType>(precision), memory_limit,
                         static_cast<runtime::MatmulPrecision>(matmul_precision)}) {
    for (size_t i = 0; i < graph->inputs.size(); ++i) {
      const auto [type, text, tags] =
          inputs[i].cast<std::tuple<py::object, std::string, std::optional<Shape>>>();
      const int value = graph->inputs[i];
      inputs_.push_back({value, py::str(graph->names[value]), input_type(type), text,
                         tags ? std::make_shared<const runtime::AxisTags>(*tags) : nullptr});
    }
    for (const int output : graph->outputs) output_names_.append(graph->names[output]);
  }

  py::dict run(py::handle feeds, py::handle outputs, bool as_tensors) {
    return run_with(feeds, outputs, as_tensors, py::none(), {}, py::none());
  }

  // `events` is None, or a list that gets the profile of this run.
  py::dict run_with(py::handle feeds, py::handle outputs, bool as_tensors, py::handle watch,
                    std::optional<uint64_t> seed, py::handle events) {
    runtime::RunOptions options{.leave_on_target = as_tensors, .seed = seed};
    std::optional<runtime::Profile> profile;
    if (!events.is_none()) options.profile = &profile.emplace();
    py::list names = output_names_;
    if (!outputs.is_none()) {
      names = py::list(py::reinterpret_borrow<py::object>(outputs));
      options.outputs.emplace();
      for (const py::handle name : names) options.outputs->push_back(value_named(name));
    }
    const std::vector<Object> results = execute(feeds, options, watch);
    if (profile) events.attr("extend")(events_of(*profile));
    py::dict by_name;
    for (size_t i = 0; i < results.size(); ++i) by_name[names[i]] = to_python(results[i], as_tensors);
    return by_name;
  }

  void prepare(py::handle feeds) { execute(feeds, {.plan_only = true}); }

  runtime::Session& session() { return session_; }

 private:
  struct Input {
    int value;
    py::str name;
    InputType type;
    std::string declared;
    std::shared_ptr<const runtime::AxisTags> tags;
  };

  int value_named(py::handle name) const {
    const auto& index_of = session_.graph().index_of;
    const auto found =
        py::isinstance<py::str>(name) ? index_of.find(name.cast<std::string>()) : index_of.end();
    if (found == index_of.end()) {
      fail(ErrorKind::Input, "the graph has no value named ", py::repr(name).cast<std::string>(),
           "; its outputs are ", py::repr(output_names_).cast<std::string>());
    }
    return found->second;
  }

  bool is_required(const Input& input) const { return !session_.graph().initializers[input.value]; }

  [[noreturn]] void refuse_names(const py::dict& feeds) const {
    std::string expected;
    std::string missing;
    py::dict unknown = feeds.attr("copy")();
    for (const Input& input : inputs_) {
      const std::string entry = cat("'", input.name.cast<std::string>(), "' (", input.declared, ")");
      unknown.attr("pop")(input.name, py::none());
      if (!is_required(input)) continue;
      expected += cat(expected.empty() ? "" : ", ", entry);
      if (!feeds.contains(input.name) && !input.type.is_optional)
        missing += cat(missing.empty() ? "" : ", ", entry);
    }
    if (unknown.empty()) fail(ErrorKind::Input, "missing input ", missing, ".");
    fail(ErrorKind::Input, "the model has no input named ",
         py::repr((*unknown.begin()).first).cast<std::string>(), "; it takes ",
         expected.empty() ? "none" : expected, ".");
  }

  std::vector<runtime::Feed> convert(py::handle given) const {
    if (!PyDict_Check(given.ptr()) && !py::hasattr(given, "keys")) {
      fail(ErrorKind::Input, "feeds must be a dict from input names to arrays, got ",
           Py_TYPE(given.ptr())->tp_name, ".");
    }
    const py::dict by_name(py::reinterpret_borrow<py::object>(given));
    std::vector<runtime::Feed> feeds;
    feeds.reserve(by_name.size());
    size_t used = 0;
    for (const Input& input : inputs_) {
      const auto data = py::reinterpret_borrow<py::object>(PyDict_GetItem(by_name.ptr(), input.name.ptr()));
      if (data) {
        ++used;
        feeds.push_back({input.value,
                         to_object(data, input.type, session_.graph().names[input.value], input.declared,
                                   session_.target().device()),
                         input.tags});
      } else if (is_required(input)) {
        if (!input.type.is_optional) refuse_names(by_name);
        feeds.push_back({input.value});
      }
    }
    if (used != by_name.size()) refuse_names(by_name);
    return feeds;
  }

  std::vector<Object> execute(py::handle given, runtime::RunOptions options, py::handle watch = Py_None) {
    const std::vector<runtime::Feed> feeds = convert(given);
    options.check_interrupt = [watch] { check_interrupt(watch); };
    options.is_watched = !watch.is_none();
    std::vector<std::string> warnings;
    options.warnings = &warnings;
    std::vector<Object> results = [&] {
      const WithoutGil unlocked;
      return session_.run(feeds, options);
    }();
    for (const std::string& warning : warnings) {
      if (PyErr_WarnFormat(PyExc_RuntimeWarning, 2, "%s", warning.c_str()) != 0)
        throw py::error_already_set();
    }
    return results;
  }

  runtime::Session session_;
  std::vector<Input> inputs_;
  py::list output_names_;
};

void bind_session(py::module_& module) {
  module.def("list_targets", [] {
    py::list targets;
    for (const auto& target : runtime::list_targets())
      targets.append(py::make_tuple(target.name, target.available, target.detail));
    return targets;
  });
  py::class_<PythonSession>(module, "Session")
      .def(py::init<const std::shared_ptr<ir::OperatorGraph>&, const py::list&, std::string, int, bool, int,
                    int64_t, int>())
      .def("run", &PythonSession::run)
      .def("run_with", &PythonSession::run_with)
      .def("prepare", &PythonSession::prepare)
      .def("trim", [](PythonSession& self) { self.session().trim(); })
      .def("lowerings", [](PythonSession& self) { return self.session().lowerings(); })
      .def("threads", [](PythonSession& self) { return self.session().target().threads(); })
      .def("device", [](PythonSession& self) { return to_text(self.session().target().device()); });
}

const Part kSessionPart(21, bind_session);

}  // namespace
}  // namespace sardonyx::bindings
