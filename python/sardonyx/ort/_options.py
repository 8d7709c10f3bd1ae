"""ONNX Runtime's options. Few of them mean anything here."""

import enum


class GraphOptimizationLevel(enum.IntEnum):
    """ORT_DISABLE_ALL is `optimize=False`; every other level is `optimize=True`."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Accepted, and without effect."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """Accepted, and without effect."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Options:
    """Takes any attribute, as ONNX Runtime has many that mean nothing here."""

    def __init__(self) -> None:
        self.log_severity_level = -1
        self.log_verbosity_level = 0
        self.logid = ""
        self._entries: dict[str, str] = {}

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} has no configuration entry {key!r}.")
        return self._entries[key]


class SessionOptions(_Options):
    """`intra_op_num_threads` and `graph_optimization_level` take effect. The rest are accepted."""

    def __init__(self) -> None:
        super().__init__()
        self.intra_op_num_threads = 0
        self.inter_op_num_threads = 0
        self.graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
        self.execution_mode = ExecutionMode.ORT_SEQUENTIAL
        self.execution_order = ExecutionOrder.DEFAULT
        self.enable_cpu_mem_arena = self.enable_mem_pattern = self.enable_mem_reuse = True
        self.enable_profiling = self.use_deterministic_compute = False
        self.optimized_model_filepath = self.profile_file_prefix = ""

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Kept, and without effect."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """What `add_session_config_entry` was given."""
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, value: int) -> None:
        """Accepted: every plan is made with the real sizes in hand."""

    def add_free_dimension_override_by_denotation(self, denotation: str, value: int) -> None:
        """Accepted, as by name."""


class RunOptions(_Options):
    """Accepted, and without effect."""

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Kept, and without effect."""
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """What `add_run_config_entry` was given."""
        return self._entry(key)
