// Brings blocks of a strided input of any real dtype into rows of its compute type.
#pragma once

#include "targets/cpu/copy.h"
#include "targets/cpu/isa/convert.h"
#include "targets/cpu/isa/reduce.h"
#include "targets/cpu/kernel.h"
#include "targets/cpu/nest.h"

namespace sardonyx::cpu {

class Reader {
 public:
  Reader(DType dtype, Isa isa);

  int64_t width() const { return width_; }  // of the compute type
  bool widens() const { return widen_ != nullptr; }
  // Whether rows with this stride are used where they lie.
  bool is_direct(int64_t column_stride) const { return !widen_ && column_stride == 1; }

  // The block at `offset` elements from `data`: where it lies if it can be, else as copy() leaves it.
  Rows read(const std::byte* data, int64_t offset, BlockStrides strides, int64_t rows, int64_t columns,
            std::byte* buffer) const;
  // Into rows that are `pitch` elements apart.
  void copy(const std::byte* data, int64_t offset, BlockStrides strides, int64_t rows, int64_t columns,
            std::byte* buffer, int64_t pitch) const;
  // As dense rows of keys, in the buffer.
  Rows read_keys(const std::byte* data, int64_t offset, BlockStrides strides, int64_t rows, int64_t columns,
                 KeyOrder order, std::byte* buffer) const;

  const KeyLoops& keys() const { return keys_; }

 private:
  int64_t stored_width_;
  int64_t width_;
  CopyBlock copy_block_;
  ConvertLoop widen_;
  KeyLoops keys_;
};

}  // namespace sardonyx::cpu
