#include "core/copy.h"

#include "cpu/backend.h"

namespace flashattn {
namespace {

Copy describe_copy(const Tensor& to, const Tensor& from) {
  Copy copy{to.data(), from.data(), to.type(), from.type(), 0, to.elements(), {1}, {1}, {1}};
  for (int axis = 0; axis < to.rank(); ++axis) {
    const int64_t size = to.size(axis);
    if (size == 1) continue;
    const int last = copy.rank - 1;
    const bool merges = last >= 0 && copy.to_strides[last] == size * to.stride(axis) &&
                        copy.from_strides[last] == size * from.stride(axis);
    const int slot = merges ? last : copy.rank++;
    copy.shape[slot] = merges ? copy.shape[slot] * size : size;
    copy.to_strides[slot] = to.stride(axis);
    copy.from_strides[slot] = from.stride(axis);
  }
  copy.rank = greater(copy.rank, 1);
  return copy;
}

void copy_within(const Backend& backend, const Queue& queue, const Tensor& to, const Tensor& from) {
  backend.copy(queue, describe_copy(to, from));
}

// A contiguous form of a tensor, in the type that crosses the bus: the tensor itself if it is one
// already, or else a temporary on its device.
class Packed {
 public:
  Packed(const Backend& backend, const Queue& queue, const Tensor& original,
         flashattn_tensor layout)
      : backend_(backend), queue_(queue), original_(original), layout_(layout) {
    layout_.data = original.data();
    layout_.device_type = original.device().type;
    layout_.device_id = original.device().id;
    if (describe_copy(tensor(), original).is_plain()) return;
    backend.allocate(queue, layout.capacity, staging_);
    layout_.data = staging_;
  }

  Packed(const Packed&) = delete;
  Packed& operator=(const Packed&) = delete;

  ~Packed() {
    if (staging_ != nullptr) guarded(nullptr, [this] { backend_.free(queue_, staging_); });
  }

  void* data() const { return layout_.data; }

  void gather() const {
    if (staging_ != nullptr) copy_within(backend_, queue_, tensor(), original_);
  }

  void scatter() const {
    if (staging_ != nullptr) copy_within(backend_, queue_, original_, tensor());
  }

 private:
  Tensor tensor() const { return {original_.name(), &layout_}; }

  const Backend& backend_;
  const Queue& queue_;
  const Tensor& original_;
  flashattn_tensor layout_;
  void* staging_ = nullptr;
};

flashattn_tensor packed_layout(flashattn_tensor t) {
  int64_t elements = 1;
  for (int axis = t.rank - 1; axis >= 0; --axis) {
    t.strides[axis] = elements;
    elements *= t.shape[axis];
  }
  t.capacity = elements * ceil_div<int>(t.type_bits, 8);
  return t;
}

// The narrower of the two types crosses the bus.
void copy_across(const flashattn_stream& stream, const Tensor& to, const Tensor& from,
                 const flashattn_tensor& layout) {
  stream.backend.refuse_during_capture(stream.queue, "copy to or from the CPU");
  const Queue host{};
  const auto packed = [&](const Tensor& t) {
    return t.device() == kCpu ? Packed(cpu::backend(), host, t, layout)
                              : Packed(stream.backend, stream.queue, t, layout);
  };
  const Packed source = packed(from);
  const Packed target = packed(to);
  source.gather();
  const auto& transfer = to.device() == kCpu ? stream.backend.download : stream.backend.upload;
  transfer(stream.queue, target.data(), source.data(), layout.capacity);
  target.scatter();
}

}  // namespace

void copy_tensor(flashattn_stream& stream, const flashattn_tensor* to_descriptor,
                 const flashattn_tensor* from_descriptor) {
  const Tensor to("the copy's target", to_descriptor);
  const Tensor from("the copy's source", from_descriptor);
  for (const Tensor* t : {&to, &from}) {
    t->require_present();
    if (t->device() != kCpu) t->require_on(stream.device);
  }
  from.require_shape(to.rank(), to.shape(), "that of the target");
  if (!is_floating(to.type()) || !is_floating(from.type())) {
    from.require_type(to.type(), ", as only fp32, fp16 and bf16 are converted");
  }
  to.require_writable({&from});

  if (to.elements() == 0) {
    if (to.device() == kCpu) stream.backend.wait(stream.queue);
  } else if (to.device() != from.device()) {
    const bool narrows = bytes_of(to.type()) < bytes_of(from.type());
    copy_across(stream, to, from, packed_layout(narrows ? *to_descriptor : *from_descriptor));
  } else if (to.device() == kCpu) {
    stream.backend.wait(stream.queue);
    copy_within(cpu::backend(), Queue{}, to, from);
  } else {
    copy_within(stream.backend, stream.queue, to, from);
  }
  if (to.device() == kCpu) report_faults(stream);
}

void clear_tensor(const flashattn_stream& stream, const Tensor& t) {
  Copy fill = describe_copy(t, t);
  fill.from = nullptr;
  stream.backend.copy(stream.queue, fill);
}

}  // namespace flashattn
