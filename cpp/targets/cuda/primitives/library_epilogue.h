// A node's epilogue around a library call: the library takes as many of its first steps as it will, and a Map
// does the rest.
#pragma once

#include "targets/cuda/dispatch.h"

namespace sardonyx::cuda {

class LibraryEpilogue {
 public:
  // `factors` is the dtype that the library multiplies. It stores that if the program rounds to it.
  LibraryEpilogue(const ir::Node& node, DType factors);

  void upload(Stream& stream);

  // Completes `call` with the longest start of the epilogue that a library takes, and with a result of
  // `shape`. False if none takes even the bare operation.
  bool enqueue(const Launch& launch, Dispatch& dispatch, const Call& call, const Shape& shape) const;
  // For work that takes several calls, and so no step of the epilogue. `calls` fills a dense tensor.
  bool enqueue_bare(const Launch& launch, Dispatch& dispatch,
                    const std::function<bool(const Argument&)>& calls) const;

 private:
  // The steps up to some instruction, and the program from there on.
  struct Cut {
    int bias = -1, residual = -1;  // among the operands
    Activation activation = Activation::None;
    DType dtype = DType::Undefined;    // of what the library stores
    const Expression* rest = nullptr;  // its last operand is that; null if it would only copy
  };

  void add_cut(Cut cut, int value);
  bool take_step(Cut& cut, int& value) const;
  bool enqueue_cut(const Launch& launch, Dispatch& dispatch, const Cut& cut,
                   const std::function<bool(const Argument&)>& calls) const;
  Argument bias_for(const Launch& launch, Dispatch& dispatch, const Cut& cut) const;

  const ir::Node& node_;
  DType factors_;
  ir::Program program_;
  std::vector<Cut> cuts_;  // from the shortest
  // Lowering widens the bias of a 16-bit product, and libraries want it back as it was.
  bool has_narrow_bias_ = false;
  std::shared_ptr<Buffer> narrow_bias_;
};

}  // namespace sardonyx::cuda
