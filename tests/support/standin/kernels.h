// Copies, and one kernel for every other operator: the CPU's, on the same memory.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "memory.h"

namespace torch::autograd {
int get_current_graph_task_id();  // Its header takes seconds to compile.
}

namespace standin {

struct Generator final : c10::GeneratorImpl {
  // A GPU draws other numbers from a seed than the CPU does.
  static constexpr uint64_t kTwist = 0x5bd1e995;
  at::Generator host = at::detail::createCPUGenerator(c10::default_rng_seed_val ^ kTwist);

  explicit Generator(c10::DeviceIndex device)
      : GeneratorImpl({kType, device}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}
  void set_current_seed(uint64_t seed) override {
    note("seedings", "");
    host.set_current_seed(seed ^ kTwist);
  }
  uint64_t current_seed() const override { return host.current_seed() ^ kTwist; }
  uint64_t seed() override { return host.seed() ^ kTwist; }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    host.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device_.index());
    copy->host = host.clone();
    return copy;
  }
};

inline const at::Generator& default_generator(c10::DeviceIndex device) {
  static auto* each = new at::Generator[kMostDevices]{at::make_generator<Generator>(0),
                                                      at::make_generator<Generator>(1)};
  return each[index_of({kType, device})];
}

inline void note_backward_pass() {
  static std::atomic<int> newest = -1;
  int task = torch::autograd::get_current_graph_task_id();
  if (task > newest && newest.exchange(task) != task) note("backward_passes", "");
}

inline void copy_between_devices(const at::Tensor& from, const at::Tensor& to) {
  int source = current_stream(from.get_device()), target = current_stream(to.get_device());
  if (source != target) note("between_devices", "copy", to.nbytes());
  auto meet = [&] {
    Lock lock(state_mutex);
    join(clocks[source], clocks[target]);
    join(clocks[target], clocks[source]);
  };
  enqueue(source), enqueue(target), meet();
  use(from, false, "copy"), use(to, true, "copy");
  on_host(to).copy_(on_host(from));
}

inline void copy_with_host(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  bool is_to_host = to.is_cpu();
  auto& on_device = is_to_host ? from : to;
  auto host = on_host(is_to_host ? to : from);
  int stream = current_stream(on_device.get_device());
  enqueue(stream);
  use(on_device, !is_to_host, "copy");
  if (!non_blocking || !is_pinned(host.data_ptr())) {
    auto* to_device = non_blocking ? "pageable_to_device" : "blocking_to_device";
    note_with_caller(is_to_host ? "blocking_to_host" : to_device, "copy", to.nbytes());
    if (is_to_host || !non_blocking) host_sees(clocks[stream]);
    on_host(to).copy_(on_host(from));
    return;
  }
  note(is_to_host ? "async_to_host" : "async_to_device", "copy", to.nbytes());
  if (!is_to_host && stream % kStreamsPerDevice) note("side_stream_to_device", "copy");
  auto own = extent(host);
  finish_copies([&](const CopyInFlight& earlier) {
    auto other = extent(earlier.pinned);
    return earlier.pinned.is_alias_of(host) && other.first < own.second &&
           own.first < other.second && earlier.tick <= clocks[stream][earlier.stream];
  });
  auto values = host.clone(c10::MemoryFormat::Contiguous);
  if (is_to_host) {
    memset(values.data_ptr(), 0xFF, values.nbytes());
    host.copy_(values);
    values.copy_(on_host(from));
  } else {
    on_host(to).copy_(values);
  }
  Lock lock(state_mutex);
  in_flight.push_back({host, values, is_to_host, stream, clocks[stream][stream]});
}

inline void copy(const c10::OperatorHandle&, c10::Stack* stack) {
  OnlyKernels only;
  bool non_blocking = torch::jit::pop(*stack).toBool();
  auto to = torch::jit::pop(*stack).toTensor(), from = torch::jit::pop(*stack).toTensor();
  note_backward_pass();
  if (to.numel() && (from.is_cpu() || to.is_cpu())) copy_with_host(from, to, non_blocking);
  else if (to.numel()) copy_between_devices(from, to);
  stack->push_back(to);
}

// `value` with each of its tensors replaced.
inline c10::IValue map_tensors(
    const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& replace) {
  if (value.isTensor()) return value.toTensor().defined() ? replace(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t at = 0; at < list.size(); ++at) list.set(at, map_tensors(list.get(at), replace));
  return list;
}

inline bool is_among(const std::string& name, std::initializer_list<const char*> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

// Whether CUDA's kernel reads something back, such as the size of its result.
inline bool reads_back(const std::string& name, c10::ArrayRef<c10::IValue> arguments) {
  auto is_on_device = [](const c10::IValue& each) {
    return each.isTensor() && !each.toTensor().is_cpu();
  };
  if (is_among(name, {"index", "_index_put_impl_"})) {
    bool has_mask = false;
    map_tensors(arguments[1], [&](const at::Tensor& index) {
      has_mask |= !index.is_cpu() && index.scalar_type() == c10::kBool;
      return index;
    });
    bool is_fill = name != "index" && arguments[1].toListRef().size() == 1 &&
                   !is_on_device(arguments[2]) && !arguments[3].toBool();
    return has_mask && !is_fill;
  }
  if (name == "repeat_interleave") return arguments[1].isNone();
  if (is_among(name, {"masked_fill_", "index_fill_"})) return is_on_device(arguments.back());
  return is_among(name, {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount",
                         "_unique", "_unique2", "unique_dim", "unique_consecutive",
                         "unique_dim_consecutive", "_coalesce", "_to_sparse"});
}

inline at::SparseTensorImpl* sparse(const at::Tensor& tensor) {
  return static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

// Makes `target` a sparse tensor like `source`, on other indices and values.
inline at::Tensor assemble(at::Tensor target, const at::Tensor& source,
                           const std::function<at::Tensor(const at::Tensor&)>& replace) {
  auto* from = sparse(source);
  auto indices = replace(from->indices()), values = replace(from->values());
  if (!target.defined()) {
    c10::DeviceGuard on(values.device());
    auto key = values.is_cpu() ? c10::DispatchKey::SparseCPU : c10::DispatchKey::SparsePrivateUse1;
    target = at::detail::make_tensor<at::SparseTensorImpl>(c10::DispatchKeySet(key), source.dtype());
  }
  sparse(target)->raw_resize_(from->sparse_dim(), from->dense_dim(), source.sizes());
  sparse(target)->set_indices_and_values_unsafe(indices, values);
  sparse(target)->set_coalesced(from->coalesced());
  return target;
}

// One call of an operator: its arguments as the CPU's, and its results as the device's.
class Call {
 public:
  explicit Call(const c10::FunctionSchema& schema)
      : schema_(schema), name_(schema.name().substr(schema.name().find("::") + 2)) {}

  void run(const c10::OperatorHandle& op, c10::DispatchKey key, c10::Stack& stack) {
    size_t count = schema_.arguments().size(), first = stack.size() - count;
    bool blocks = reads_back(name_, torch::jit::last(stack, count));
    for (size_t at = 0; at < count; ++at) lower(stack[first + at], schema_.arguments()[at]);
    if (device_ < 0) device_ = current_device;
    for (size_t at = 0; at < count; ++at) lower_generator(stack[first + at], schema_.arguments()[at]);
    bool launches = launches_kernel();
    if (launches) enqueue(current_stream(device_));
    op.redispatchBoxed(c10::DispatchKeySet(key), &stack);
    for (auto& each : tensors_) {
      if (each.is_written) write_back(each.on_device, each.on_host);
      if (!launches) continue;
      auto& tensor = each.on_device;
      use(tensor.is_sparse() ? sparse(tensor)->values() : tensor, each.is_written, name_);
    }
    for (size_t at = first; at < stack.size(); ++at) {
      stack[at] = map_tensors(stack[at], [&](const at::Tensor& result) { return lift(result); });
    }
    if (blocks) {
      note_with_caller("blocking_to_host", name_);
      host_sees(clocks[current_stream(device_)]);
    }
  }

 private:
  struct Argument {
    at::Tensor on_device, on_host;
    bool is_written;
  };
  const c10::FunctionSchema& schema_;
  std::string name_;
  c10::DeviceIndex device_ = -1;
  std::vector<Argument> tensors_;
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;  // The device's and the host's.

  bool launches_kernel() const {
    auto& results = schema_.returns();
    bool is_view = !results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite();
    return !is_view && !is_among(name_, {"empty", "empty_strided", "resize_", "set_", "is_set_to",
                                         "_nnz", "sparse_dim", "dense_dim", "is_coalesced"});
  }

  void expect(c10::Device device) {
    TORCH_CHECK(device.type() == kType && (device_ < 0 || device_ == index_of(device)),
                "Expected all tensors to be on the same device, but ", name_, " found ", device,
                " beside the stand-in.");
    device_ = index_of(device);
  }

  void lower(c10::IValue& value, const c10::Argument& declared) {
    bool is_written = declared.alias_info() && declared.alias_info()->isWrite();
    bool is_index = value.isList() && declared.name() == "indices";
    if (value.isDevice()) {
      expect(value.toDevice());
      value = c10::Device(c10::kCPU);
    } else if (value.isStorage()) {
      expect(value.toStorage().device());
      value = lower(value.toStorage());
    }
    value = map_tensors(value, [&](const at::Tensor& tensor) {
      if (tensor.is_cpu() && tensor.dim() == 0 && !is_written) return tensor;
      if (tensor.is_cpu() && is_index) {
        note_with_caller("blocking_to_device", name_, tensor.nbytes());
        return tensor;
      }
      expect(tensor.device());
      for (auto& each : tensors_) {
        if (each.on_device.is_same(tensor)) return each.is_written |= is_written, each.on_host;
      }
      auto dense = [&](const at::Tensor& each) { return view_like(each, lower(each.storage())); };
      auto lowered = tensor.is_sparse() ? assemble({}, tensor, dense) : dense(tensor);
      tensors_.push_back({tensor, lowered, is_written});
      return tensors_.back().on_host;
    });
  }

  c10::Storage lower(const c10::Storage& storage) {
    for (auto& [on_device, on_host] : storages_) {
      if (on_device.is_alias_of(storage)) return on_host;
    }
    return storages_.emplace_back(storage, as_host_storage(storage)).second;
  }

  void lower_generator(c10::IValue& value, const c10::Argument& declared) {
    if (declared.name() != "generator") return;
    auto generator = value.isNone() ? default_generator(device_) : value.toGenerator();
    TORCH_CHECK(generator.device().type() == kType, "Expected a 'standin' device type for "
                "generator but found '", generator.device().type(), "'");
    value = generator.get<Generator>()->host;
  }

  c10::Storage lift(const c10::Storage& storage) {
    for (auto& [on_device, on_host] : storages_) {
      if (!on_host.is_alias_of(storage)) continue;
      if (on_device.data() != on_host.data()) {  // The kernel has resized it.
        on_device.set_data_ptr_noswap(adopt(on_host, device_));
        on_device.set_nbytes(on_host.nbytes());
      }
      return on_device;
    }
    return storages_.emplace_back(device_storage(storage, device_, true), storage).first;
  }

  at::Tensor lift(const at::Tensor& result) {
    for (auto& each : tensors_) {
      if (each.on_host.is_same(result)) return each.on_device;
    }
    if (result.is_sparse()) return lift_sparse({}, result);
    return view_like(result, lift(result.storage()));
  }

  at::Tensor lift_sparse(const at::Tensor& target, const at::Tensor& result) {
    return assemble(target, result, [&](const at::Tensor& part) { return lift(part); });
  }

  void write_back(const at::Tensor& tensor, const at::Tensor& written) {
    if (tensor.is_sparse()) return void(lift_sparse(tensor, written));
    auto* impl = tensor.unsafeGetTensorImpl();
    auto storage = lift(written.storage());
    if (!storage.is_alias_of(tensor.storage())) impl->set_storage_keep_dtype(storage);
    if (tensor.sizes() != written.sizes() || tensor.strides() != written.strides() ||
        tensor.storage_offset() != written.storage_offset()) {
      impl->set_sizes_and_strides(written.sizes(), written.strides(), written.storage_offset());
    }
  }
};

template <c10::DispatchKey key>
void run_on_host(const c10::OperatorHandle& op, c10::Stack* stack) {
  OnlyKernels only;
  note_backward_pass();
  Call(op.schema()).run(op, key, *stack);
}

}  // namespace standin
