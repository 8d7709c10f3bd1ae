// Brings blocks of a strided input of any real dtype into rows of its compute type.
#pragma once

#include "targets/cpu/elementwise/conversion.h"
#include "targets/cpu/elementwise/copy.h"
#include "targets/cpu/kernel.h"
#include "targets/cpu/nest.h"
#include "targets/cpu/reduce/isa/reduce.h"

namespace sardonyx::cpu {

class Reader {
 public:
  Reader(DType dtype, Isa isa) : Reader(dtype, isa, compute_type(dtype)) {}
  Reader(DType dtype, Isa isa, DType as);

  int64_t width() const { return width_; }  // of the compute type
  bool widens() const { return widen_.converts(); }
  // Whether rows with this stride are used where they lie.
  bool is_direct(int64_t column_stride) const { return !widens() && column_stride == 1; }

  // The block at `offset` elements from `data`: where it lies if it can be, else as copy() leaves it.
  Rows read(const std::byte* data, int64_t offset, BlockStrides strides, int64_t rows, int64_t columns,
            std::byte* buffer) const;
  // Into rows that are `pitch` elements apart.
  void copy(const std::byte* data, int64_t offset, BlockStrides strides, int64_t rows, int64_t columns,
            std::byte* buffer, int64_t pitch) const {
    widen_(data + offset * widen_.from_width(), strides, buffer, {pitch, 1}, rows, columns);
  }
  // As dense rows of keys, in the buffer.
  Rows read_keys(const std::byte* data, int64_t offset, BlockStrides strides, int64_t rows, int64_t columns,
                 KeyOrder order, std::byte* buffer) const;

  const KeyLoops& keys() const { return keys_; }

 private:
  BlockConverter widen_;
  int64_t width_;
  KeyLoops keys_;
};

}  // namespace sardonyx::cpu
