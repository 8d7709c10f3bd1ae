// What kernels and the host code that launches them must agree on.
#pragma once

namespace sardonyx::cuda {

// Every field of a kernel's parameter is 8 bytes, so the host lays them out by listing them in order.
using Word = long long;

constexpr int kWarpSize = 32;
constexpr int kBlockShift = 8;
constexpr int kThreads = 1 << kBlockShift;  // in every block
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kWidestAccess = 16;  // bytes

// How a thread reaches its lanes of one tensor: elements that are neighbours along the last axis.
enum class Access : unsigned char {
  Strided,    // one by one
  Packed,     // in aligned accesses of up to kWidestAccess
  Broadcast,  // they are all the same element
  Counted,    // there is no memory, and each is its own offset
  Staged,     // the kernel has fetched them itself
};

// The first index out of range since the stream was last waited for.
struct IndexFault {
  unsigned long long site;  // 0: there was none
  Word index;
  Word extent;
};

constexpr int kTickets = 4096;

// What a stream's kernels share. All of it is zero between them, but for a fault.
struct StreamState {
  IndexFault fault;
  unsigned tickets[kTickets];  // by which the blocks of a row find out which is the last to finish
};

constexpr int kTransposeTile = 32;
constexpr int kProductTile = 64;     // rows and columns of the result per block
constexpr int kSquare = 4;           // and per thread
constexpr int kCachedPacks = 4;      // how much of its row a thread keeps in registers
constexpr int kColumnsPerGroup = 4;  // of weights, which share the loads of a few rows
constexpr int kKeysPerBlock = 128;   // in the attention of one query
constexpr int kSortTile = 1024;      // entries that a block sorts in shared memory

struct alignas(16) SortEntry {
  unsigned long long key;
  Word position;
};

}  // namespace sardonyx::cuda
