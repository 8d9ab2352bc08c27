// Registers the stand-in with torch, as its PrivateUse1 backend. Python calls the C functions.

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <torch/library.h>

#include "kernels.h"

namespace at::autocast {
Tensor cached_cast(ScalarType type, const Tensor& tensor, c10::DeviceType device);
ScalarType get_autocast_dtype(c10::DeviceType device);
}  // namespace at::autocast

namespace standin {
namespace {

using c10::DispatchKey;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count > 0; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new PinnedAllocator;
    return allocator;
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device);
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return at::make_generator<Generator>(index_of({kType, device}));
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    auto memory = host_storage(size);
    std::copy_n(static_cast<const char*>(storage.data()), std::min(size, storage.nbytes()),
                static_cast<char*>(memory.mutable_data()));
    storage.set_data_ptr_noswap(adopt(memory, storage.device().index()));
    storage.set_nbytes(size);
  }
};

template <bool is_lower>
void autocast(const c10::OperatorHandle& op, c10::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard once(DispatchKey::AutocastPrivateUse1);
  auto type = is_lower ? at::autocast::get_autocast_dtype(kType) : c10::kFloat;
  for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value) {
    *value = map_tensors(*value, [&](const at::Tensor& tensor) {
      return at::autocast::cached_cast(type, tensor, kType);
    });
  }
  op.callBoxed(stack);
}

// The CPU's kernel copies the indices and the values between any two devices.
void copy_sparse(const c10::OperatorHandle& op, c10::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::SparseCPU), stack);
}

void record_stream_kernel(const c10::OperatorHandle&, c10::Stack* stack) {
  auto stream = torch::jit::pop(*stack).toStream();
  record_stream(torch::jit::pop(*stack).toTensor().storage().data_ptr(), stream);
}

// As with CUDA, `parameter.data` may move between the host and the device.
void is_shallow_copy_allowed(const c10::OperatorHandle&, c10::Stack* stack) {
  auto from = torch::jit::pop(*stack).toTensor(), to = torch::jit::pop(*stack).toTensor();
  stack->push_back(from.layout() == to.layout() && !from.is_meta() && !to.is_meta());
}

void on_host_kernel(const c10::OperatorHandle&, c10::Stack* stack) {
  stack->back() = on_host(stack->back().toTensor());
}

void on_device_kernel(const c10::OperatorHandle&, c10::Stack* stack) {
  auto device = torch::jit::pop(*stack).toInt();
  auto tensor = torch::jit::pop(*stack).toTensor();
  stack->push_back(view_like(tensor, device_storage(tensor.storage(), device, false)));
}

void generator_kernel(const c10::OperatorHandle&, c10::Stack* stack) {
  stack->back() = default_generator(stack->back().toInt());
}

void move_into_kernel(const c10::OperatorHandle&, c10::Stack* stack) {
  auto memory = torch::jit::pop(*stack).toTensor().storage();
  auto storage = torch::jit::pop(*stack).toTensor().storage();
  memcpy(memory.mutable_data(), storage.data(), storage.nbytes());
  block_of(storage.data_ptr())->memory = memory;
  auto* block = storage.mutable_data_ptr().release_context();
  storage.set_data_ptr_noswap({memory.mutable_data(), block, free_block, storage.device()});
}

template <c10::BoxedKernel::BoxedKernelFunction* kernel>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kernel>();
}

// Its registrations last as long as the process.
torch::Library& library(const char* space, std::optional<DispatchKey> key) {
  auto kind = key ? torch::Library::IMPL : torch::Library::DEF;
  return *new torch::Library(kind, space, key, __FILE__, __LINE__);
}

void register_kernels() {
  library("_", DispatchKey::PrivateUse1).fallback(boxed<run_on_host<DispatchKey::CPU>>());
  library("_", DispatchKey::AutocastPrivateUse1).fallback(torch::CppFunction::makeFallthrough());
  auto& aten = library("aten", DispatchKey::PrivateUse1);
  auto& sparse = library("aten", DispatchKey::SparsePrivateUse1);
  // An operator's definition in terms of others would come before the fallback.
  auto& dispatcher = c10::Dispatcher::singleton();
  for (auto& name : dispatcher.getAllOpNames()) {
    if (name.getNamespace() != "aten") continue;
    auto op = *dispatcher.findOp(name);
    bool is_composite = op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
        op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional);
    bool is_direct = op.hasKernelForDispatchKey(DispatchKey::CPU) ||
        is_among(name.name, {"aten::convolution", "aten::_convolution", "aten::convolution_backward"});
    if (is_composite && is_direct) {
      aten.impl(c10::toString(name).c_str(), boxed<run_on_host<DispatchKey::CPU>>());
    }
    if (is_among(name.name, {"aten::copy_", "aten::copy_sparse_to_sparse_"})) {
      if (name.overload_name.empty()) sparse.impl(name.name.c_str(), boxed<copy_sparse>());
    } else if (op.hasKernelForDispatchKey(DispatchKey::SparseCPU)) {
      sparse.impl(c10::toString(name).c_str(), boxed<run_on_host<DispatchKey::SparseCPU>>());
    }
  }
  aten.impl("_copy_from", boxed<copy>());
  aten.impl("record_stream", boxed<record_stream_kernel>());
  for (auto key : {DispatchKey::PrivateUse1, DispatchKey::AutogradPrivateUse1}) {
    library("aten", key).impl("_has_compatible_shallow_copy_type", boxed<is_shallow_copy_allowed>());
  }
  // A copy resolves these bits itself, and resolving them takes a copy.
  for (auto key : {DispatchKey::Conjugate, DispatchKey::Negative}) {
    library("aten", key).impl("_copy_from", torch::CppFunction::makeFallthrough());
  }
  library("standin", std::nullopt)
      .def("on_host(Tensor tensor) -> Tensor", boxed<on_host_kernel>())
      .def("on_device(Tensor tensor, int device) -> Tensor", boxed<on_device_kernel>())
      .def("default_generator(int device) -> Generator", boxed<generator_kernel>())
      .def("move_into(Tensor tensor, Tensor memory) -> ()", boxed<move_into_kernel>());
}

}  // namespace

extern "C" {

void standin_register(const char* journal, decltype(find_caller) caller) {
  open_journal(journal);
  find_caller = caller;
  c10::impl::DeviceGuardImplRegistrar(kType, new Guard);
  c10::SetAllocator(kType, &device_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  register_kernels();
}

void standin_autocast(const char* name, bool is_lower) {
  static auto& aten = library("aten", DispatchKey::AutocastPrivateUse1);
  aten.impl(name, is_lower ? boxed<autocast<true>>() : boxed<autocast<false>>());
}

void standin_set_device_count(int count) { device_count = count; }
int standin_device_count() { return device_count; }
int standin_current_device() { return current_device; }
void standin_set_device(int device) { current_device = device; }
Bytes* standin_bytes(int device) { return &device_bytes[device]; }
}

}  // namespace standin
