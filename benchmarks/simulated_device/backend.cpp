// A PrivateUse1 backend whose memory is the host's and whose kernels are the CPU's. It adds the refusals of a real
// accelerator, and tells Python of each float64 tensor and of each operation that would make the host wait.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

namespace simulated {
using namespace at;

constexpr auto kSim = DeviceType::PrivateUse1;
const Device kDevice(kSim, 0);
const DispatchKeySet kKeys(DispatchKey::PrivateUse1);

// ---- What Python is told. It is reached through ctypes, since pybind11 doubles the time of the build.

void (*listener)(const char*) = nullptr;
// The CPU fallback copies its arguments to the host and back. A real kernel would not, so those copies are not told.
thread_local int fallback_depth = 0;
struct InFallback {
  InFallback() { fallback_depth++; }
  ~InFallback() { fallback_depth--; }
};

void tell(const char* kind) {
  if (listener && !fallback_depth) listener(kind);
}

// ---- Memory, streams and random numbers.

struct SimAllocator : c10::Allocator {
  DataPtr allocate(size_t size) override {
    void* memory = c10::alloc_cpu(size);
    return {memory, memory, &c10::free_cpu, kDevice};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &c10::free_cpu; }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};
SimAllocator allocator;
REGISTER_ALLOCATOR(kSim, &allocator);

struct SimGuard : c10::impl::NoOpDeviceGuardImpl<kSim> {
  Device exchangeDevice(Device) const override { return kDevice; }
  Device getDevice() const override { return kDevice; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, kDevice); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(kDevice); }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(const DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, SimGuard);

struct SimGenerator : CPUGeneratorImpl {
  Generator on_host = at::detail::createCPUGenerator();
  SimGenerator() {
    device_ = kDevice;
    key_set_ = kKeys;
  }
  void set_current_seed(uint64_t seed) override {
    CPUGeneratorImpl::set_current_seed(seed);
    on_host.set_current_seed(seed);
  }
  c10::intrusive_ptr<TensorImpl> get_state() const override { return on_host.get_state().getIntrusivePtr(); }
  void set_state(const TensorImpl& state) override { on_host.unsafeGetGeneratorImpl()->set_state(state); }
};

void resize_storage(const Storage& storage, size_t size) {
  auto memory = allocator.allocate(size);
  if (storage.data()) memcpy(memory.get(), storage.data(), std::min(size, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(size);
}

struct SimHooks : PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Generator getNewGenerator(DeviceIndex) const override { return make_generator<SimGenerator>(); }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetAllocator(kCPU); }
  void resizePrivateUse1Bytes(const Storage& storage, size_t size) const override { resize_storage(storage, size); }
};

// ---- The kernels that every backend must have.

using std::optional;

ScalarType supported(optional<ScalarType> given) {
  auto dtype = c10::dtype_or_default(given);
  TORCH_CHECK_TYPE(dtype != kDouble, "The simulated device has no float64, as Apple's MPS has none.");
  return dtype;
}

Tensor sim_empty(IntArrayRef sizes, optional<ScalarType> dtype, optional<Layout>, optional<Device>, optional<bool>,
                 optional<MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, kKeys, supported(dtype), format);
}

Tensor sim_empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<ScalarType> dtype, optional<Layout>,
                         optional<Device>, optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys, supported(dtype));
}

Tensor host_view(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(kCPU));
}

void make_room(const Tensor& tensor) {
  size_t size =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (tensor.numel() && size > tensor.storage().nbytes()) resize_storage(tensor.storage(), size);
}

const Tensor& sim_resize(const Tensor& tensor, IntArrayRef sizes, optional<MemoryFormat> format) {
  if (tensor.sizes() != sizes) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    make_room(tensor);
  }
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

Tensor sim_copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!to.numel()) return to;
  if (from.is_cpu() != to.is_cpu()) {
    // MPS cannot convert while it copies, so `.to("cpu", torch.float64)` fails there, and `.cpu().double()` works.
    if (to.is_cpu() && !fallback_depth) supported(to.scalar_type());
    if (to.is_cpu() || !non_blocking) tell(to.is_cpu() ? "to host" : "to device");
  }
  AutoDispatchBelowADInplaceOrView untracked;
  host_view(to).copy_(host_view(from));
  return to;
}

Tensor sim_copy_and_resize(const Tensor& from, const Tensor& to) {
  if (!to.is_cpu()) sim_resize(to, from.sizes(), {});
  return sim_copy(from, to, false);
}

Scalar sim_item(const Tensor& tensor) {
  tell("item");
  return host_view(tensor).item();
}

Tensor& sim_set(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_storage_offset(offset);
  if (strides.data()) impl->set_sizes_and_strides(sizes, strides);
  else impl->set_sizes_contiguous(sizes);
  make_room(tensor);
  return tensor;
}

Tensor& sim_set_storage(Tensor& tensor, Storage storage) {
  return sim_set(tensor, storage, 0, {int64_t(storage.nbytes() / tensor.itemsize())}, {});
}

Tensor& sim_set_tensor(Tensor& tensor, const Tensor& source) {
  return sim_set(tensor, source.storage(), source.storage_offset(), source.sizes(), source.strides());
}

// ---- Every other operation: check its arguments as CUDA does, then run the CPU's kernel.

// The size or the value of their result is known only once the device has finished.
const char* const kWaits[] = {"aten::nonzero",  "aten::masked_select", "aten::_unique2",          "aten::unique_dim",
                              "aten::bincount", "aten::equal",         "aten::unique_consecutive", "aten::repeat_interleave"};

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  const auto& arguments = op.schema().arguments();
  bool is_indexing = name == "aten::index" || name.find("index_put") != std::string::npos;
  bool waits = false;
  for (const char* waiting : kWaits) waits |= name == waiting;

  for (size_t i = 0; i < arguments.size(); i++) {
    auto& value = (*stack)[stack->size() - arguments.size() + i];
    bool is_written = arguments[i].alias_info() && arguments[i].alias_info()->isWrite(), is_on_host = false;
    if (value.isTensor()) {
      // A scalar on the host may be read.
      const auto& tensor = value.toTensor();
      is_on_host = tensor.defined() && tensor.is_cpu() && (tensor.dim() > 0 || is_written);
    } else if (value.isTensorList()) {
      // `cat` skips an empty vector, wherever it is.
      for (const Tensor& tensor : value.toTensorVector())
        is_on_host |= tensor.defined() && tensor.is_cpu() && !(tensor.dim() == 1 && !tensor.numel());
    } else if (is_indexing && value.isList()) {
      // A mask is turned into indices, and indices on the host are copied over.
      for (const auto& index : value.toListRef())
        if (index.isTensor() && index.toTensor().defined())
          waits |= index.toTensor().scalar_type() == kBool || index.toTensor().is_cpu();
    } else if (value.isGenerator()) {
      auto generator = value.toGenerator();
      TORCH_CHECK(generator.device().type() == kSim, "Expected a 'sim' generator but found 'cpu' (", name, ")");
      value = static_cast<SimGenerator*>(generator.unsafeGetGeneratorImpl())->on_host;
    }
    TORCH_CHECK(!is_on_host, "Expected all tensors to be on the same device, but found sim:0 and cpu (`",
                arguments[i].name(), "` of ", name, ")");
  }
  // `repeat_interleave` need not wait once it is given `output_size`.
  if (name == "aten::repeat_interleave" && !stack->back().isNone()) waits = false;
  if (waits) tell(name.c_str());

  InFallback in_fallback;
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  at::native::cpu_fallback(op, stack);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", sim_empty);
  m.impl("empty_strided", sim_empty_strided);
  m.impl("resize_", sim_resize);
  m.impl("_copy_from", sim_copy);
  m.impl("_copy_from_and_resize", sim_copy_and_resize);
  m.impl("_local_scalar_dense", sim_item);
  m.impl("set_.source_Storage_storage_offset", sim_set);
  m.impl("set_.source_Storage", sim_set_storage);
  m.impl("set_.source_Tensor", sim_set_tensor);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  // Their composite kernels would reach for a device's own stubs.
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm", "abs.out",
                    "index.Tensor", "_softmax", "_log_softmax"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }
}  // namespace simulated

// ---- Autocast, by CUDA's own lists of operations.

namespace at::autocast {
#define LOWER(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define FP32(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define FP32_BY_DEFAULT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define PROMOTE(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  AT_FORALL_LOWER_PRECISION_FP(LOWER)
  AT_FORALL_FP32(FP32)
  AT_FORALL_FP32_SET_OPT_DTYPE(FP32_BY_DEFAULT)
  AT_FORALL_PROMOTE(PROMOTE)
}
}  // namespace at::autocast

extern "C" void register_hooks() { at::RegisterPrivateUse1HooksInterface(new simulated::SimHooks()); }
extern "C" void set_listener(void (*listener)(const char*)) { simulated::listener = listener; }
