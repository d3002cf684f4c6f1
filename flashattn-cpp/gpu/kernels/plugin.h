// Makes a plug-in's table of functions from its lists of kernels.
#pragma once

#include "gpu/device/launch.cuh"
#include "gpu/dispatch/route.h"
#include "gpu/kernels/append.h"
#include "gpu/kernels/copy.h"
#include "gpu/kernels/general/general.h"
#include "gpu/kernels/padding.h"
#include "gpu/kernels/quantize/quantize.h"
#include "gpu/kernels/selection/selection.h"
#include "gpu/kernels/softmax/softmax.h"

namespace flashattn::gpu {

// What a plug-in chooses for itself. The other operations have one kernel on all GPUs.
struct Plugin {
  Kernels<Attention> attention;
  Kernels<Attention> probs;  // run after the attention kernel
  Kernels<Backward> backward;
  Kernels<SoftmaxMatmul> softmax_matmul;
  TileSelector tile_selector;
  AttentionKernel survey;  // optional: its workspace is what a prepared mask holds

  void route(const Attention& a, Route<Attention>& route) const {
    route.add(attention, a);
    if (a.probs.data != nullptr) route.add(probs, a);
  }
  void route(const Backward& call, Route<Backward>& route) const { route.add(backward, call); }
  void route(const SoftmaxMatmul& call, Route<SoftmaxMatmul>& route) const {
    route.add(softmax_matmul, call);
  }
};

template <Plugin (*kMakePlugin)()>
class PluginTable {
 public:
  static const Backend* get() {
    static const Backend table = make();
    return &table;
  }

 private:
  // It is never destroyed, since threads may still make calls while the process exits.
  static const Plugin& plugin() {
    static const Plugin* const made = new Plugin(kMakePlugin());
    return *made;
  }

  template <class Call>
  static void plan(const Queue& queue, const Call& call, flashattn_plan& plan) {
    Route<Call> route(queue, {});
    plugin().route(call, route);
    route.describe(plan);
  }

  template <class Call>
  static void run(const Queue& queue, const Call& call, Workspace workspace) {
    Route<Call> route(queue, workspace);
    plugin().route(call, route);
    const OnDevice device(queue);
    route.run();
  }

  static void measure_tables(const Attention& a, uint64_t& bytes) {
    const auto measure = plugin().survey.workspace_bytes;
    bytes = measure != nullptr ? measure({Queue{}, a, {}, {}}) : 0;
  }

  static void prepare_tables(const Queue& queue, const Attention& a) {
    Attention unprepared = a;
    unprepared.survey.prepared = nullptr;
    const OnDevice device(queue);
    plugin().survey.run({queue, unprepared, {}, {}}, a.survey.prepared);
  }

  static void plan_selection(const Queue& /*queue*/, const Select& call, flashattn_plan& plan) {
    plan_select(plugin().tile_selector, call, plan);
  }

  static void select(const Queue& queue, const Select& call, Workspace workspace) {
    select_blocks(plugin().tile_selector, queue, call, workspace);
  }

  static Backend make() {
    Backend backend = vendor::runtime_backend();
    backend.plan_attention.bind<plan<Attention>>();
    backend.attention.bind<run<Attention>>();
    backend.measure_tables.bind<measure_tables>();
    backend.prepare_tables.bind<prepare_tables>();
    backend.plan_backward.bind<plan<Backward>>();
    backend.backward.bind<run<Backward>>();
    backend.plan_softmax_matmul.bind<plan<SoftmaxMatmul>>();
    backend.softmax_matmul.bind<run<SoftmaxMatmul>>();
    backend.plan_select.bind<plan_selection>();
    backend.select.bind<select>();
    backend.copy.bind<copy>();
    backend.copy_rows.bind<copy_rows>();
    backend.blank_padding.bind<blank_padding>();
    backend.append.bind<append>();
    backend.plan_quantize.bind<plan_quantize>();
    backend.quantize.bind<quantize>();
    backend.summarize.bind<summarize>();
    backend.plan_softmax.bind<plan_softmax>();
    backend.softmax.bind<run_softmax>();
    backend.plan_merge.bind<plan_merge>();
    backend.merge.bind<run_merge>();
    return backend;
  }
};

}  // namespace flashattn::gpu

// Defines the plug-in's one export. `make_plugin` is a function that returns its Plugin.
#define FA_EXPORT_PLUGIN(name, make_plugin)                                   \
  extern "C" __attribute__((visibility("default"))) const flashattn::Backend* \
  flashattn_plugin_##name() {                                                 \
    return flashattn::gpu::PluginTable<make_plugin>::get();                   \
  }
