// The device's memory, which is the host's under another name, and pinned memory.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <torch/version.h>

#include <map>

#include "streams.h"

namespace standin {

struct Access {
  int stream;
  int64_t tick, begin, end;
  bool is_write;
};

// One allocation. As in CUDA's caching allocator, it belongs to the stream that asked for it.
struct Block {
  c10::Storage memory;
  c10::DeviceIndex device;
  int64_t counted_bytes;
  int stream;
  uint64_t recorded_streams = 0;
  std::vector<Access> accesses;
};
inline std::array<Bytes, kMostDevices> device_bytes{};

inline void count(const Block& block, int sign) {
  auto& own = device_bytes[block.device];
  own.live += sign * block.counted_bytes;
  own.peak = std::max(own.peak, own.live);
  add_bytes(sign * block.counted_bytes);
}

inline void free_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  Lock lock(state_mutex);
  count(*block, -1);
  for (auto& last : block->accesses) {
    auto known = std::max(clocks[block->stream][last.stream], host_clock[last.stream]);
    if (last.tick > known && !(block->recorded_streams >> last.stream & 1)) {
      return note("races", "freed while another stream may use it", block->memory.nbytes());
    }
  }
}

inline Block* block_of(const c10::DataPtr& data) { return data.cast_context<Block>(free_block); }

inline c10::DataPtr adopt(c10::Storage memory, c10::DeviceIndex device, bool is_counted = true) {
  TORCH_CHECK(device < device_count, "There is no stand-in device ", int(device), " here.");
  int64_t size = memory.nbytes();
  int stream = current_stream(device);
  auto* block = new Block{memory, device, is_counted ? size : 0, stream};
  Lock lock(state_mutex);
  // The stream's earlier work may still be using this memory, for a tensor that is gone.
  if (is_counted) block->accesses.push_back({stream, clocks[stream][stream], 0, size, true});
  count(*block, +1);
  return {memory.mutable_data(), block, free_block, {kType, device}};
}

inline void record_stream(const c10::DataPtr& data, const c10::Stream& stream) {
  Lock lock(state_mutex);
  if (auto* block = block_of(data)) block->recorded_streams |= uint64_t(1) << number_of(stream);
}

// The first byte of its storage that a tensor covers, and the one after the last.
inline std::pair<int64_t, int64_t> extent(const at::Tensor& tensor) {
  int64_t first = tensor.storage_offset(), last = first;
  for (int dim = 0; dim < tensor.dim(); ++dim) last += (tensor.size(dim) - 1) * tensor.stride(dim);
  return {first * tensor.itemsize(), (tensor.numel() ? last + 1 : first) * tensor.itemsize()};
}

// Notes a race if another stream has used the same bytes, and the current one has not waited.
inline void use(const at::Tensor& tensor, bool is_write, const std::string& name) {
  auto* block = block_of(tensor.storage().data_ptr());
  if (!block || !tensor.numel()) return;
  int stream = current_stream(block->device);
  auto [begin, end] = extent(tensor);
  bool is_race = false;
  {
    Lock lock(state_mutex);
    std::vector<Access> kept;
    for (auto& last : block->accesses) {
      bool conflicts = last.begin < end && begin < last.end && (is_write || last.is_write);
      is_race |= conflicts && last.tick > clocks[stream][last.stream];
      bool is_replaced = last.stream == stream && begin <= last.begin && last.end <= end &&
                         (is_write || !last.is_write);
      if (!is_replaced && last.tick > host_clock[last.stream]) kept.push_back(last);
    }
    kept.push_back({stream, clocks[stream][stream], begin, end, is_write});
    block->accesses = std::move(kept);
  }
  if (is_race) note_with_caller("races", name + " did not wait for another stream");
}

inline c10::Storage host_storage(size_t size) {
  return {c10::Storage::use_byte_size_t(), size, c10::GetCPUAllocator(), true};
}

#if TORCH_VERSION_MINOR >= 9
using AllocatorBase = c10::DeviceAllocator;
#else
using AllocatorBase = c10::Allocator;
#endif

// Methods without `override` are virtual only in later versions of torch.
struct DeviceAllocator final : AllocatorBase {
  c10::DataPtr allocate(size_t size) override { return adopt(host_storage(size), current_device); }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
  bool initialized() { return true; }
  void emptyCache(std::pair<unsigned long long, unsigned long long>) {}
  void recordStream(const c10::DataPtr& data, c10::Stream stream) { record_stream(data, stream); }
  void resetAccumulatedStats(c10::DeviceIndex) {}
  void resetPeakStats(c10::DeviceIndex index) { device_bytes[index].peak = device_bytes[index].live; }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = device_bytes[index].live;
    stats.allocated_bytes[0].peak = device_bytes[index].peak;
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) {
    constexpr size_t total = size_t(16) << 30;
    return {total - device_bytes[index].live, total};
  }
};
inline auto& device_allocator = *new DeviceAllocator;

inline auto& pinned_blocks = *new std::map<const void*, c10::Storage>;

inline bool is_pinned(const void* address) {
  Lock lock(state_mutex);
  auto after = pinned_blocks.upper_bound(address);
  if (after == pinned_blocks.begin()) return false;
  auto& [start, memory] = *--after;
  return address < static_cast<const char*>(start) + memory.nbytes();
}

struct PinnedAllocator final : c10::Allocator {
  static void release(void* address) {
    Lock lock(state_mutex);
    pinned_blocks.erase(address);
  }
  c10::DataPtr allocate(size_t size) override {
    note("pinned_allocations", "", size);
    auto memory = host_storage(size);
    Lock lock(state_mutex);
    pinned_blocks[memory.data()] = memory;
    return {memory.mutable_data(), memory.mutable_data(), release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

inline c10::Storage device_storage(c10::Storage memory, c10::DeviceIndex device, bool is_counted) {
  return {c10::Storage::use_byte_size_t(), memory.nbytes(), adopt(memory, device, is_counted),
          &device_allocator, true};
}

// The same memory as the CPU's. It keeps the original alive.
inline c10::Storage as_host_storage(const c10::Storage& storage) {
  auto release = [](void* original) { delete static_cast<c10::Storage*>(original); };
  c10::DataPtr data(storage.mutable_data(), new c10::Storage(storage), release, c10::kCPU);
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data),
          c10::GetCPUAllocator(), true};
}

// A tensor laid out like another, on the device of `storage`.
inline at::Tensor view_like(const at::Tensor& like, c10::Storage storage) {
  auto key = storage.device_type() == kType ? c10::DispatchKey::PrivateUse1 : c10::DispatchKey::CPU;
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

inline at::Tensor on_host(const at::Tensor& tensor) {
  return view_like(tensor, tensor.is_cpu() ? tensor.storage() : as_host_storage(tensor.storage()));
}

}  // namespace standin
