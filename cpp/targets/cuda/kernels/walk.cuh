// How kernels read and write strided tensors, and run generated programs on the way.
//
// A kernel names an element by its row-major position in a shape. The host merges the axes that it can, so
// for dense tensors a position is an offset. Index is int unless the sizes need 64 bits.
#pragma once

#include "core/scalar.h"
#include "targets/cuda/kernels/converters.cuh"
#include "targets/cuda/kernels/shared.h"

namespace sardonyx::cuda::kernels {

using formats::reinterpret;

template <DType D>
struct Element : Format<D> {};
// It is only ever moved.
template <>
struct Element<DType::Complex128> {
  struct Stored {
    Word real, imaginary;
  };
};
template <DType D>
using Stored = typename Element<D>::Stored;
template <DType D>
using Compute = typename Format<D>::Compute;

template <class T>
constexpr int pack_alignment(int lanes) {
  return lanes == 1 ? alignof(T) : lanes * sizeof(T) < kWidestAccess ? lanes * sizeof(T) : kWidestAccess;
}

// Aligned so that copying one is a vector load or store.
template <class T, int N>
struct alignas(pack_alignment<T>(N)) Pack {
  T lanes[N];
};

// The element whose bits are the low bits of a word.
template <class T>
T from_bits(unsigned long long bits) {
  if constexpr (sizeof(T) == 8) return reinterpret<T>(bits);
  if constexpr (sizeof(T) == 4) return reinterpret<T>(static_cast<unsigned>(bits));
  if constexpr (sizeof(T) < 4) return static_cast<T>(bits);
}

template <class T>
T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class Index>
Index global_thread() {
  return Index(blockIdx.x) * kThreads + Index(threadIdx.x);
}

// A size to divide by. In 32 bits that is a multiplication, by Granlund and Montgomery's method.
struct Extent {
  Word size;
  unsigned multiplier;
  unsigned shift;

  // Divides `position`, and returns the remainder.
  template <class Index>
  Index peel(Index& position) const {
    const Index whole = position;
    if constexpr (sizeof(Index) == 4) {
      position = (__umulhi(whole, multiplier) + whole) >> shift;
    } else {
      position = whole / size;
    }
    return whole - position * Index(size);
  }
};

// Tensors of one shape, of which a thread takes Lanes neighbouring elements at a time.
template <class IndexType, int Rank, int Lanes, Access... Modes>
struct Walk {
  using Index = IndexType;
  static constexpr int kLanes = Lanes;
  static constexpr int kCount = sizeof...(Modes);

  Word starts[kCount];  // an address, or a Counted tensor's first element
  Extent extents[Rank];
  Word strides[Rank][kCount];

  struct Cursor {
    static constexpr int kLanes = Lanes;
    const Walk& walk;
    Index offsets[kCount];

    template <class T>
    T* address(int tensor) const {
      return reinterpret_cast<T*>(walk.starts[tensor]) + offsets[tensor];
    }

    template <int Tensor, class T, class Given = int>
    Pack<T, Lanes> load([[maybe_unused]] const Given& given = 0) const {
      constexpr Access kMode = mode<Tensor>();
      if constexpr (kMode == Access::Staged) {
        return reinterpret<Pack<T, Lanes>>(given);
      } else if constexpr (kMode == Access::Packed) {
        return global(reinterpret_cast<const Pack<T, Lanes>*>(address<T>(Tensor)));
      } else {
        const Index step = kMode == Access::Broadcast ? 0 : Index(walk.strides[Rank - 1][Tensor]);
        Pack<T, Lanes> values;
#pragma unroll
        for (int lane = 0; lane < Lanes; ++lane) {
          if constexpr (kMode == Access::Counted) {
            values.lanes[lane] = walk.starts[Tensor] + offsets[Tensor] + lane * step;
          } else {
            values.lanes[lane] = global(address<T>(Tensor) + lane * step);
          }
        }
        return values;
      }
    }

    // Into the last tensor.
    template <class T>
    void store(const Pack<T, Lanes>& values) const {
      T* first = address<T>(kCount - 1);
      if constexpr (mode<kCount - 1>() == Access::Packed) {
        writable_global(reinterpret_cast<Pack<T, Lanes>*>(first)) = values;
      } else {
#pragma unroll
        for (int lane = 0; lane < Lanes; ++lane) {
          writable_global(first + lane * Index(walk.strides[Rank - 1][kCount - 1])) = values.lanes[lane];
        }
      }
    }
  };

  template <int Tensor>
  static constexpr Access mode() {
    constexpr Access kModes[] = {Modes...};
    return kModes[Tensor];
  }

  Cursor at(Index position) const {
    Cursor cursor{*this, {}};
#pragma unroll
    for (int axis = Rank - 1; axis >= 0; --axis) {
      const Index coordinate = axis == 0 ? position : extents[axis].peel(position);
#pragma unroll
      for (int tensor = 0; tensor < kCount; ++tensor)
        cursor.offsets[tensor] += coordinate * Index(strides[axis][tensor]);
    }
    return cursor;
  }
};

// One instruction of a generated program. Values stay in their stored form, so each is rounded; only a Cast
// saturates.
template <ScalarOp Op, DType From, DType To, class... Arguments>
Stored<To> compute(Arguments... arguments) {
  if constexpr (Op == ScalarOp::Not && From == DType::Bool) {
    return ((arguments == 0) && ...);
  } else {
    return narrow_element<To>(apply_scalar<Op>(widen_element<From>(arguments)...), CastMode{false});
  }
}

// A program with the tensors that it loads and, if it is written, the one that takes its result.
template <class Program, class Tensors>
struct Bound {
  using Index = typename Tensors::Index;
  using Result = typename Program::Result;
  static constexpr int kLanes = Tensors::kLanes;

  Tensors tensors;

  Pack<Result, kLanes> read(Index position) const { return Program::run(tensors.at(position), 0); }

  // `given` stands for the program's accumulator, or its Staged operand.
  template <class Given>
  void write(Index position, const Given& given) const {
    const auto cursor = tensors.at(position);
    cursor.store(Program::run(cursor, given));
  }

  // The first `count` of N neighbours, where count is a multiple of kLanes if it is less than N.
  template <class T, int N>
  void write_some(Index position, const T (&values)[N], Index count) const {
#pragma unroll
    for (int first = 0; first < N; first += kLanes) {
      Pack<T, kLanes> given;
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) given.lanes[lane] = values[first + lane];
      if (first < count) write(position + first, given);
    }
  }
};

}  // namespace sardonyx::cuda::kernels
