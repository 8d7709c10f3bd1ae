#include "core/packing.h"

#include "core/error.h"
#include "testing.h"

namespace sardonyx {
namespace {

TEST_CASE("Sub-byte elements are packed as one stream of bits, lowest first") {
  for (const DType dtype : {DType::UInt2, DType::Int4, DType::Float6E2M3}) {
    const int bits = info(dtype).bits;
    for (int count = 0; count <= 70; ++count) {
      std::vector<uint8_t> elements(count);
      std::vector<uint8_t> clean(count);
      std::vector<std::byte> want((count * bits + 7) / 8);
      for (int i = 0; i < count; ++i) {
        elements[i] = static_cast<uint8_t>(i * 167 + 29);  // the bits above an element are to be ignored
        clean[i] = elements[i] % (1 << bits);
        for (int bit = 0; bit < bits; ++bit) {
          const int position = i * bits + bit;
          want[position / 8] |= std::byte((elements[i] >> bit & 1) << position % 8);
        }
      }
      INFO(cat(count, " of ", dtype));
      std::vector<std::byte> packed(raw_data_size(dtype, {count}));
      to_raw_data(Tensor::of(dtype, {count}, elements), packed);
      CHECK(packed == want);
      const Tensor unpacked = from_raw_data(dtype, {count}, want);
      CHECK(std::equal(clean.begin(), clean.end(), unpacked.elements<uint8_t>().begin()));
    }
  }
}

TEST_CASE("A wrong length of raw data is refused before memory is allocated") {
  const std::vector<std::byte> bytes(3);
  CHECK_THROWS_WITH(from_raw_data(DType::Int4, {7}, bytes), "int4[7] takes 4 bytes, got 3");
  CHECK_THROWS_WITH(from_raw_data(DType::UInt8, {int64_t{1} << 40}, bytes),
                    "uint8[1099511627776] takes 1099511627776 bytes, got 3");
  CHECK_THROWS_AS(from_raw_data(DType::String, {3}, bytes), Error);
}

}  // namespace
}  // namespace sardonyx
