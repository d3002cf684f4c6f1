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
  (captured_ ? *captured_ : queued_).push_back(std::move(work));
}

void Stream::finish() {
  for (const Work& work : std::exchange(queued_, {})) {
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
  captured_.emplace();
}

Graph Stream::end_capture() {
  std::optional<Graph> graph = std::exchange(captured_, {});
  if (!graph) throw Failure{hip::kIllegalState, "the stream is not captured"};
  require(!std::exchange(ruined_, false), hip::kStreamCaptureInvalidated, "the capture is ruined");
  return std::move(*graph);
}

}  // namespace flashattn::emulator
