#include "core/copy.h"

#include <algorithm>

#include "cpu/backend.h"

namespace flashattn {
namespace {

// Of the axes from `first_axis` on.
Copy describe_copy(const Tensor& to, const Tensor& from, int first_axis = 0) {
  Copy copy{to.data(), from.data(), to.type(), from.type(), 0, 1, {1}, {1}, {1}};
  for (int axis = first_axis; axis < to.rank(); ++axis) {
    const int64_t size = to.size(axis);
    if (size == 1) continue;
    copy.elements *= size;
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

// The driver moves plain bytes between its GPUs, whether or not their kernels reach each other.
bool is_from_peer(const Tensor& to, const Tensor& from) {
  return to && from && to.device() != kCpu && from.device().type == to.device().type &&
         from.device() != to.device();
}

void require_rows(const Tensor& t, const int32_t* rows, int count) {
  FA_REQUIRE(rows != nullptr || count == 0, "the list of rows of %s is NULL", t.name());
  for (int i = 0; i < count; ++i) {
    FA_REQUIRE(rows[i] >= 0 && rows[i] < t.size(0),
               "row %d is listed for %s, which has shape %s; expected an index of its first axis",
               rows[i], t.name(), t.shape_text().c_str());
  }
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  bool same = a.data() == b.data() && a.size(0) == b.size(0);
  for (int axis = 0; axis < a.rank(); ++axis) same &= a.stride(axis) == b.stride(axis);
  return same;
}

bool writes_a_row_twice(RowCopy copy) {
  int32_t* end = copy.to_rows + copy.count;
  std::sort(copy.to_rows, end);
  return std::adjacent_find(copy.to_rows, end) != end;
}

void copy_rows_on_cpu(const RowCopy& copy) {
  const int64_t bytes = bytes_of(copy.row.to_type);
  for (int i = 0; i < copy.count; ++i) {
    Copy row = copy.row;
    row.to = static_cast<char*>(row.to) + copy.to_rows[i] * copy.to_step * bytes;
    row.from = static_cast<const char*>(row.from) + copy.from_rows[i] * copy.from_step * bytes;
    if (row.to != row.from) cpu::backend().copy(Queue{}, row);
  }
}

}  // namespace

void copy_tensor(flashattn_stream& stream, const flashattn_tensor* to_descriptor,
                 const flashattn_tensor* from_descriptor) {
  const Tensor to("the copy's target", to_descriptor);
  const Tensor from("the copy's source", from_descriptor);
  const bool from_peer = is_from_peer(to, from);
  for (const Tensor* t : {&to, &from}) {
    t->require_present();
    if (t->device() != kCpu && !(from_peer && t == &from)) t->require_on(stream.device);
  }
  from.require_shape(to.rank(), to.shape(), "that of the target");
  if (!is_floating(to.type()) || !is_floating(from.type())) {
    from.require_type(to.type(), ", as only fp32, fp16 and bf16 are converted");
  }
  to.require_writable({&from});

  if (to.elements() == 0) {
    if (to.device() == kCpu) stream.backend.wait(stream.queue);
  } else if (from_peer) {
    FA_REQUIRE(describe_copy(to, from).is_plain(),
               "the copy's source is on %s and its target on %s; expected packed tensors of one "
               "type between GPUs",
               from.device().label().c_str(), to.device().label().c_str());
    copy_within(stream.backend, stream.queue, to, from);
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

void add_tensor(const flashattn_stream& stream, const flashattn_tensor* to_descriptor,
                const flashattn_tensor* from_descriptor) {
  const Tensor to("the sum", to_descriptor);
  const Tensor from("the term", from_descriptor);
  for (const Tensor* t : {&to, &from}) {
    t->require_on(stream.device);
    t->require_floating();
  }
  from.require_shape(to.rank(), to.shape(), "that of the sum");
  to.require_writable({&from});
  if (to.elements() == 0) return;
  Copy copy = describe_copy(to, from);
  copy.adds = true;
  stream.backend.copy(stream.queue, copy);
}

void copy_rows(const flashattn_stream& stream, ListedRows target, ListedRows source, int count) {
  const Tensor to("the copy's target", target.tensor);
  const Tensor from("the copy's source", source.tensor);
  to.require_on(stream.device);
  from.require_on(stream.device);
  from.require_type(to.type(), ", that of the target");
  FA_REQUIRE(to.rank() > 0 && from.rank() == to.rank() &&
                 std::equal(to.shape() + 1, to.shape() + to.rank(), from.shape() + 1),
             "the copy's source has shape %s and its target %s; expected rows of one shape",
             from.shape_text().c_str(), to.shape_text().c_str());
  const bool in_place = is_same_view(to, from);
  to.require_writable({in_place ? &to : &from});
  FA_REQUIRE(count >= 0, "count is %d; expected 0 or more", count);
  require_rows(to, target.rows, count);
  require_rows(from, source.rows, count);
  if (to.elements() == 0) return;

  RowCopy copy{describe_copy(to, from, 1), to.stride(0), from.stride(0), 0, false, {}, {}};
  for (int done = 0; done < count; done += copy.count) {
    copy.count = lesser(count - done, RowCopy::kMaxRows);
    std::copy_n(target.rows + done, copy.count, copy.to_rows);
    std::copy_n(source.rows + done, copy.count, copy.from_rows);
    if (stream.device == kCpu) {
      copy_rows_on_cpu(copy);
    } else {
      copy.in_order = in_place || writes_a_row_twice(copy);
      stream.backend.copy_rows(stream.queue, copy);
    }
  }
}

void clear_tensor(const flashattn_stream& stream, const Tensor& t) {
  Copy fill = describe_copy(t, t);
  fill.from = nullptr;
  stream.backend.copy(stream.queue, fill);
}

}  // namespace flashattn
