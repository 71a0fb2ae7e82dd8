// PrivateUse1 devices whose memory is the host's and whose kernels are the CPU's. To
// the rest of PyTorch they are accelerators: autograd starts a thread for each one.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/GeneratorForPrivateuseone.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
using std::optional;
using torch::jit::Stack;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

thread_local DeviceIndex current_index = 0;

DeviceIndex resolve(int64_t index) {
  TORCH_CHECK(index < DEVICE_COUNT, "there are ", DEVICE_COUNT, " simulated devices");
  return index < 0 ? current_index : index;
}

// Kernels finish before they return, so one stream is enough and nothing is waited for.
struct DeviceSwitch final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return DEVICE_COUNT; }
  Device getDevice() const override { return Device(kType, current_index); }
  void setDevice(Device to) const override { current_index = resolve(to.index()); }
  void uncheckedSetDevice(Device to) const noexcept override { setDevice(to); }
  Device exchangeDevice(Device to) const override {
    return Device(kType, std::exchange(current_index, resolve(to.index())));
  }

  Stream getStream(Device on) const noexcept override {
    return Stream(Stream::DEFAULT, Device(kType, resolve(on.index())));
  }
  Stream getDefaultStream(Device on) const override { return getStream(on); }
  Stream getNewStream(Device on, int) const override { return getStream(on); }
  Stream exchangeStream(Stream only) const noexcept override { return only; }
  bool queryStream(const Stream&) const override { return true; }
  bool queryEvent(void*) const override { return true; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};

struct HostMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    return c10::DataPtr(data, data, c10::free_cpu, Device(kType, current_index));
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};
HostMemory memory;

// CPU kernels accept only CPU generators, so each generator of a device contains one.
struct DeviceGenerator final : c10::GeneratorImpl {
  DeviceGenerator(DeviceIndex index, at::Generator engine)
      : GeneratorImpl(Device(kType, index), kKeys), engine(std::move(engine)) {}

  void set_current_seed(uint64_t seed) override {
    std::lock_guard held(engine.mutex());
    engine.set_current_seed(seed);
  }
  uint64_t current_seed() const override { return engine.current_seed(); }
  uint64_t seed() override {
    std::lock_guard held(engine.mutex());
    return engine.seed();
  }
  void set_offset(uint64_t offset) override { engine.set_offset(offset); }
  uint64_t get_offset() const override { return engine.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    std::lock_guard held(engine.mutex());
    engine.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    std::lock_guard held(engine.mutex());
    return engine.unsafeGetGeneratorImpl()->get_state();
  }
  GeneratorImpl* clone_impl() const override {
    std::lock_guard held(engine.mutex());
    return new DeviceGenerator(device().index(), engine.clone());
  }

  mutable at::Generator engine;
};

at::Generator new_generator(DeviceIndex index) {
  return at::make_generator<DeviceGenerator>(index, at::detail::createCPUGenerator());
}

const at::Generator& default_generator(int64_t index) {
  // Never freed: autograd's threads outlive static destructors.
  static const auto* generators = [] {
    auto* all = new std::vector<at::Generator>;
    while (all->size() < DEVICE_COUNT) {
      all->push_back(new_generator(all->size()));
    }
    return all;
  }();
  return (*generators)[resolve(index)];
}

at::Generator engine_of(const at::Generator& generator) {
  TORCH_CHECK(
      generator.device().type() == kType,
      "Expected a 'sim' device type for generator but found ",
      generator.device());
  return generator.get<DeviceGenerator>()->engine;
}

// Which of these are virtual depends on the release.
struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }
  bool hasPrimaryContext(DeviceIndex) const { return true; }
  at::Generator getNewGenerator(DeviceIndex index) const { return new_generator(index); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const {
    return default_generator(index);
  }
};

Tensor empty(
    c10::IntArrayRef sizes,
    optional<c10::ScalarType> dtype,
    optional<c10::Layout>,
    optional<Device> device,
    optional<bool>,
    optional<c10::MemoryFormat> format) {
  c10::OptionalDeviceGuard on(device);
  return at::detail::empty_generic(
      sizes, &memory, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(
    c10::IntArrayRef sizes,
    c10::IntArrayRef strides,
    optional<c10::ScalarType> dtype,
    optional<c10::Layout>,
    optional<Device> device,
    optional<bool>) {
  c10::OptionalDeviceGuard on(device);
  return at::detail::empty_strided_generic(
      sizes, strides, &memory, kKeys, c10::dtype_or_default(dtype));
}

Tensor seen_from_cpu(const Tensor& tensor) {
  if (tensor.is_cpu()) {
    return tensor;
  }
  auto options = at::TensorOptions().dtype(tensor.dtype());
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), options);
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool) {
  if (target.numel() > 0) {
    seen_from_cpu(target).copy_(seen_from_cpu(source));
  }
  return target;
}

Tensor copy_from_and_resize(const Tensor& source, const Tensor& target) {
  if (target.sizes() != source.sizes()) {
    target.resize_(source.sizes());
  }
  return copy_from(source, target, false);
}

// As on CUDA, this takes no generator, and no other operator is called for its draw.
std::tuple<Tensor, Tensor> native_dropout(const Tensor& input, double p, optional<bool> train) {
  double keep = train.value_or(true) ? 1 - p : 1;
  Tensor mask = empty(input.sizes(), at::kBool, {}, input.device(), {}, {});
  seen_from_cpu(mask).bernoulli_(keep, engine_of(default_generator(input.get_device())));
  return {input.mul(mask).mul_(keep == 0 ? 0 : 1 / keep), mask};
}

Device device_of_call(const c10::OperatorHandle& op, const Stack& stack) {
  optional<Device> found;
  for (const auto& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    if (argument.isTensor() && argument.toTensor().defined()) {
      Device device = argument.toTensor().device();
      if (device.type() == kType) {
        TORCH_CHECK(
            found.value_or(device) == device,
            "Expected all tensors to be on the same device, but found ",
            *found, " and ", device);
        found = device;
      }
    }
  }
  return found.value_or(Device(kType, current_index));
}

// For operators that only describe memory: the CPU's kernel can take the tensor itself.
void run_in_place(const c10::OperatorHandle& op, Stack* stack) {
  c10::DeviceGuard on(device_of_call(op, *stack));
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

void run_on_copies(const c10::OperatorHandle& op, Stack* stack) {
  Device device = device_of_call(op, *stack);
  const auto& arguments = op.schema().arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].name() == "generator") {
      auto& given = torch::jit::peek(*stack, i, arguments.size());
      given = engine_of(
          given.isNone() ? default_generator(device.index()) : given.toGenerator());
    }
  }
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

} // namespace

namespace at {
#if TORCH_MINOR < 7
REGISTER_GENERATOR_PRIVATEUSE1(new_generator)
#endif
C10_REGISTER_GUARD_IMPL(PrivateUse1, DeviceSwitch);
} // namespace at

extern "C" int exchange_device(int index) {
  return index < 0 ? current_index : std::exchange(current_index, index);
}

TORCH_LIBRARY(sim, m) {
  c10::SetAllocator(kType, &memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  m.def("default_generator", [](int64_t index) -> at::Generator {
    return default_generator(index);
  });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_from_and_resize);
  m.impl("native_dropout", native_dropout);
  for (const char* name :
       {"_reshape_alias", "as_strided", "is_set_to", "resize_", "set_.source_Storage",
        "set_.source_Storage_storage_offset", "set_.source_Tensor", "unfold", "view",
        "view_as_complex", "view_as_real"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<run_in_place>());
  }
  // Their out= forms resize the output and back, which warns if it is only a copy.
  for (const char* name : {"mse_loss", "smooth_l1_loss"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<run_on_copies>());
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_copies>());
}
