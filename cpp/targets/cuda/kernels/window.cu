// What slides a window over a channels-last image: Pool, and the two forms of Conv.
#include "targets/cuda/kernels/folds.cuh"
#include "targets/cuda/kernels/product.cu"

namespace sardonyx::cuda::kernels {

template <DType D, class IndexType, int Rank>
struct Windows {
  using Index = IndexType;
  using Value = Compute<D>;
  static constexpr DType kDType = D;
  struct Axis {
    Extent positions, kernel;
    Word size, stride;  // of the image
    Word step, dilation, pad;
  };
  const Stored<D>* x;
  Word image_stride, channel_stride;
  Word taps;
  Word padding;  // what a convolution finds there
  Axis axes[Rank];

  // The corner of a window, or a tap relative to that.
  struct Place {
    Index offset;
    Index coordinates[Rank];
    bool exists;
  };

  Place corner(Index pixel) const {
    Place place{0, {}, true};
#pragma unroll
    for (int i = Rank - 1; i >= 0; --i) {
      place.coordinates[i] = axes[i].positions.peel(pixel) * Index(axes[i].step) - Index(axes[i].pad);
      place.offset += place.coordinates[i] * Index(axes[i].stride);
    }
    place.offset += pixel * Index(image_stride);
    return place;
  }

  Place tap(Index which) const {
    Place place{0, {}, which < Index(taps)};
#pragma unroll
    for (int i = Rank - 1; i >= 0; --i) {
      place.coordinates[i] = axes[i].kernel.peel(which) * Index(axes[i].dilation);
      place.offset += place.coordinates[i] * Index(axes[i].stride);
    }
    return place;
  }

  // The row-major position of a tap among the spatial axes, or -1 in the padding.
  Index locate(const Place& corner, const Place& tap) const {
    bool inside = corner.exists && tap.exists;
    Index position = 0;
#pragma unroll
    for (int i = 0; i < Rank; ++i) {
      const Index coordinate = corner.coordinates[i] + tap.coordinates[i];
      inside = inside && coordinate >= 0 && coordinate < Index(axes[i].size);
      position = inside ? position * Index(axes[i].size) + coordinate : -1;
    }
    return position;
  }

  const Stored<D>* address(const Place& corner, const Place& tap, Index channel) const {
    return x + (corner.offset + tap.offset + channel * Index(channel_stride));
  }

  Value fetch(const Place& corner, const Place& tap, Index channel) const {
    return locate(corner, tap) < 0 ? Value(padding) : widen_element<D>(global(address(corner, tap, channel)));
  }
};

// Several lanes need the image's channels to be packed.
template <class F, class Image, class Out>
struct Pool {
  using Index = typename Out::Index;
  static constexpr int kLanes = Out::kLanes;
  Image image;
  Out out;
  Word count, identity;
  Extent channels;

  void run() const {
    const Index position = global_thread<Index>() * kLanes;
    if (position >= Index(count)) return;
    Index pixel = position;
    const Index channel = channels.peel(pixel);
    const auto corner = image.corner(pixel);
    typename F::State states[kLanes];
#pragma unroll
    for (auto& state : states) state = F::start(identity);
    for (Index which = 0; which < Index(image.taps); ++which) {
      const auto tap = image.tap(which);
      const Index at = image.locate(corner, tap);
      if (at < 0) continue;
      const auto elements = global(
          reinterpret_cast<const Pack<Stored<Image::kDType>, kLanes>*>(image.address(corner, tap, channel)));
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        states[lane] =
            F::combine(states[lane], F::lift(widen_element<Image::kDType>(elements.lanes[lane]), at));
      }
    }
    Pack<typename F::Result, kLanes> results;
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) results.lanes[lane] = F::finish(states[lane], 1);
    out.write(position, results);
  }
};

// A thread for each result: for groups with too few filters to fill a tile, as in a depthwise convolution.
template <class Image, DType Weight, class Out>
struct Convolve {
  using Index = typename Out::Index;
  using T = typename Image::Value;
  Image image;
  Out out;
  const Stored<Weight>* weights;  // dense
  Word count, group_channels;
  Extent filters, group_filters;

  void run() const {
    const Index position = global_thread<Index>();
    if (position >= Index(count)) return;
    Index pixel = position;
    const Index filter = filters.peel(pixel), depth = group_channels;
    Index group = filter;
    group_filters.peel(group);
    const auto corner = image.corner(pixel);
    const Stored<Weight>* weight = weights + filter * Index(image.taps) * depth;
    T sum = 0;
    for (Index which = 0; which < Index(image.taps); ++which) {
      const auto tap = image.tap(which);
      for (Index channel = group * depth; channel < (group + 1) * depth; ++channel) {
        sum = multiply_add(image.fetch(corner, tap, channel), widen_element<Weight>(global(weight++)), sum);
      }
    }
    out.write(position, Pack<T, 1>{sum});
  }
};

// For each group, the matrix that has a row for each window, without ever being stored.
template <class Image>
struct Patches {
  using Index = typename Image::Index;
  Image image;
  Extent group_channels;

  struct PatchLines {
    using Place = typename Image::Place;
    const Patches& patches;
    Index group, first, count;

    bool is_dense_in_depth() const { return true; }
    Place line(int which) const {
      Place corner = patches.image.corner(which < count ? first + which : 0);
      corner.exists = which < count;
      return corner;
    }
    Place step(Index k) const {
      const Index channel = group * Index(patches.group_channels.size) + patches.group_channels.peel(k);
      Place tap = patches.image.tap(k);
      tap.offset += channel * Index(patches.image.channel_stride);
      return tap;
    }
    auto fetch(const Place& corner, const Place& tap) const { return patches.image.fetch(corner, tap, 0); }
  };

  PatchLines lines(Index group, Index first, Index count, Index) const {
    return {*this, group, first, count};
  }
};

}  // namespace sardonyx::cuda::kernels
