// Streams and events. Kernels run at once, so a stream is only a vector clock: for each stream,
// how much of its work is known to come before this one's next. The host has such a clock too.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <chrono>
#include <list>

#include "journal.h"

namespace standin {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kMostDevices = 2, kStreamsPerDevice = 16;
// A device that lagged further would stop the host too.
constexpr size_t kMostCopiesInFlight = 1024;
using Clock = std::array<int64_t, kMostDevices * kStreamsPerDevice>;

inline int device_count = 0;
inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local std::array<int, kMostDevices> current_ids{};
inline std::array<Clock, kMostDevices * kStreamsPerDevice> clocks{};
inline Clock host_clock{};

inline c10::DeviceIndex index_of(c10::Device device) {
  c10::DeviceIndex index = device.has_index() ? device.index() : current_device;
  TORCH_CHECK(index < kMostDevices, "Invalid device ordinal: ", device);
  return index;
}

inline int number_of(const c10::Stream& stream) {
  return index_of(stream.device()) * kStreamsPerDevice + stream.id();
}

inline int current_stream(c10::DeviceIndex device) {
  return device * kStreamsPerDevice + current_ids[device];
}

inline void join(Clock& clock, const Clock& other) {
  for (size_t each = 0; each < clock.size(); ++each) {
    clock[each] = std::max(clock[each], other[each]);
  }
}

inline void enqueue(int stream) {
  Lock lock(state_mutex);
  join(clocks[stream], host_clock);
  ++clocks[stream][stream];
}

// Keeps autograd, autocast and Python's modes away from the CPU's kernels.
struct OnlyKernels {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset | c10::python_ks};
};

// A copy to or from pinned memory, whose end the host has not yet seen.
struct CopyInFlight {
  at::Tensor pinned, values;
  bool is_to_host;
  int stream;
  int64_t tick;

  void finish() const {
    OnlyKernels only;
    if (is_to_host) {
      pinned.copy_(values);
    } else if (memcmp(pinned.contiguous().data_ptr(), values.data_ptr(), values.nbytes())) {
      note("races", "pinned memory was written while a copy from it was in flight");
    }
  }
};
inline auto& in_flight = *new std::list<CopyInFlight>;

template <typename Predicate>
void finish_copies(Predicate is_due) {
  std::list<CopyInFlight> finished;  // Freeing may take the GIL, so this outlives the lock.
  Lock lock(state_mutex);
  for (auto next = in_flight.begin(); next != in_flight.end();) {
    auto copy = next++;
    if (is_due(*copy) || in_flight.size() > kMostCopiesInFlight) {
      copy->finish();
      finished.splice(finished.end(), in_flight, copy);
    }
  }
}

inline void host_sees(const Clock& clock) {
  {
    Lock lock(state_mutex);
    join(host_clock, clock);
  }
  finish_copies([](const CopyInFlight& copy) { return copy.tick <= host_clock[copy.stream]; });
}

void record_stream(const c10::DataPtr& data, const c10::Stream& stream);

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time;
  c10::DeviceIndex device;
  bool was_queried = false;

  bool is_seen() const {
    return std::equal(clock.begin(), clock.end(), host_clock.begin(), std::less_equal());
  }
  // Whether the device has later work to go on with, while the host waits for this.
  bool has_work_behind() const {
    int stream = current_stream(device);
    return clocks[stream][stream] > std::max(clock[stream], host_clock[stream]);
  }
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(c10::Device device, int id) {
    return c10::Stream(c10::Stream::UNSAFE, c10::Device(kType, index_of(device)), id);
  }
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return {kType, current_device}; }
  void setDevice(c10::Device device) const override { current_device = index_of(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(current_device, index_of(device))};
  }
  c10::Stream getStream(c10::Device device) const noexcept override {
    return stream(device, current_ids[index_of(device)]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<int> made;
    return stream(device, 1 + made++ % (kStreamsPerDevice - 1));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream next) const noexcept override {
    return stream(next.device(), std::exchange(current_ids[index_of(next.device())], next.id()));
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& on) const override {
    record_stream(data, on);
  }

  void record(void** event, const c10::Stream& on, c10::DeviceIndex, c10::EventFlag)
      const override {
    Lock lock(state_mutex);
    *event = *event ? *event : new Event;
    *static_cast<Event*>(*event) = {clocks[number_of(on)], std::chrono::steady_clock::now(),
                                    index_of(on.device())};
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& waiting) const override {
    Lock lock(state_mutex);
    if (event) join(clocks[number_of(waiting)], static_cast<Event*>(event)->clock);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

  // The first answer is "not yet", so that callers meet both, and polling ends.
  bool queryEvent(void* queried) const override {
    auto* event = static_cast<Event*>(queried);
    if (!event || event->is_seen()) return true;
    if (!std::exchange(event->was_queried, true)) return false;
    host_sees(event->clock);
    return true;
  }
  bool queryStream(const c10::Stream& queried) const override {
    host_sees(clocks[number_of(queried)]);
    return true;
  }
  void synchronizeEvent(void* awaited) const override {
    auto* event = static_cast<Event*>(awaited);
    if (!event || event->is_seen()) return;
    note_with_caller(event->has_work_behind() ? "lagging_waits" : "event_waits", "synchronize");
    host_sees(event->clock);
  }
  void synchronizeStream(const c10::Stream& awaited) const override {
    note_with_caller("stream_waits", "synchronize");
    queryStream(awaited);
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    note_with_caller("device_waits", "synchronize");
    for (int id = 0; id < kStreamsPerDevice; ++id) queryStream(stream({kType, device}, id));
  }
};

}  // namespace standin
