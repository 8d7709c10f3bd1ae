"""ONNX Runtime's errors, as other names for those that Sardonyx raises in their place."""

from sardonyx._errors import Error, InputError, ModelError, TargetError, UnsupportedError

Fail = RuntimeException = Error
InvalidArgument = InputError
InvalidGraph = InvalidProtobuf = ModelError
NoSuchFile = FileNotFoundError
NotImplemented = UnsupportedError
EPFail = TargetError
