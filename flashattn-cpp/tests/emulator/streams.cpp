#include "tests/emulator/streams.h"

#include <list>
#include <map>
#include <utility>

#include "tests/emulator/settings.h"

namespace flashattn::emulator {
namespace {

std::list<Stream>& streams() {
  static auto* const all = new std::list<Stream>;
  return *all;
}

}  // namespace

Stream::Stream(int device) : device_(device), allowance_(settings().work_limit) {}

Stream* Stream::create(int device) { return &streams().emplace_back(Stream(device)); }

Stream& Stream::of(void* handle, int device) {
  if (handle == nullptr) {
    static auto* const usual = new std::map<int, Stream*>;
    Stream*& stream = (*usual)[device];
    if (stream == nullptr) stream = create(device);
    return *stream;
  }
  for (Stream& stream : streams()) {
    if (&stream == handle) return stream;
  }
  throw Failure{hip::kInvalidHandle, "there is no such stream"};
}

void Stream::destroy(Stream& stream) {
  stream.finish();
  streams().remove_if([&stream](const Stream& other) { return &other == &stream; });
}

void Stream::finish_all() {
  for (Stream& stream : streams()) stream.finish();
}

void Stream::disturb_captures() {
  bool any = false;
  for (Stream& stream : streams()) any |= stream.ruined_ = stream.captured_.has_value();
  require(!any, hip::kStreamCaptureUnsupported, "the call is not allowed during a capture");
}

void Stream::add(Work work) {
  require(!ruined_, hip::kStreamCaptureInvalidated, "an earlier call has ruined the capture");
  if (captured_) return captured_->push_back(std::move(work));
  queued_.push_back(std::move(work));
  ++added_;
}

Stream::Mark Stream::mark() {
  require(!captured_, hip::kStreamCaptureUnsupported, "events in graphs are not emulated");
  Mark mark;
  mark.stream_ = this;
  mark.finished_ = finished_;
  mark.position_ = added_;
  return mark;
}

void Stream::Mark::reach() const {
  if (is_reached()) return;
  stream_->run_until(position_);
  if (stream_->failure_) throw Failure(*stream_->failure_);
}

void Stream::run_until(uint64_t position) {
  for (; *finished_ < position; ++*finished_) {
    const Work work = std::move(queued_.front());
    queued_.pop_front();
    try {
      if (!failure_) work(allowance_);
    } catch (const Failure& failure) {
      failure_ = failure;
    }
  }
}

void Stream::wait() {
  ruined_ = captured_.has_value();
  require(!ruined_, hip::kStreamCaptureUnsupported, "a captured stream cannot be waited for");
  finish();
  if (const auto failure = std::exchange(failure_, {})) throw Failure(*failure);
}

void Stream::begin_capture() {
  require(!captured_, hip::kIllegalState, "the stream is captured already");
  static uint64_t captures = 0;
  capture_id_ = ++captures;
  captured_.emplace();
}

Graph Stream::end_capture() {
  std::optional<Graph> graph = std::exchange(captured_, {});
  if (!graph) throw Failure{hip::kIllegalState, "the stream is not captured"};
  require(!std::exchange(ruined_, false), hip::kStreamCaptureInvalidated, "the capture is ruined");
  return std::move(*graph);
}

}  // namespace flashattn::emulator
