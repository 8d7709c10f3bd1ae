// Gather. It has several lanes only where they share their indices.
#include "targets/cuda/kernels/lookup.cuh"

namespace sardonyx::cuda::kernels {

// The tensors are the indices, the data and the result.
template <class T, class Tensors, class Indices>
struct Gather {
  using Index = typename Tensors::Index;
  Tensors tensors;
  Indices indices;
  Word count;

  void run() const {
    const Index position = global_thread<Index>() * Tensors::kLanes;
    if (position >= Index(count)) return;
    auto cursor = tensors.at(position);
    Pack<T, Tensors::kLanes> elements{};
    if (indices.apply(cursor)) elements = cursor.template load<Tensors::kCount - 2, T>();
    cursor.store(elements);
  }
};

}  // namespace sardonyx::cuda::kernels
