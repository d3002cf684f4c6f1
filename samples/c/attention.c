/* Causal attention through flashattn.h, without Java, checked against the definition.
 *
 *   attention                                    on the CPU
 *   attention sm90 path/to/libflashattn_sm90.so  on the first GPU; likewise sm80 and rocm
 */
#include <flashattn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TOKENS = 200, HEADS = 2, HEAD_SIZE = 64, ELEMENTS = TOKENS * HEADS * HEAD_SIZE };
enum { Q, K, V, OUT, TENSORS };

typedef float values[TOKENS][HEADS][HEAD_SIZE];

typedef struct backend {
  const char* name;
  int32_t code;
  int32_t device_type;
} backend;

static const backend backends[] = {{"cpu", FLASHATTN_BACKEND_CPU, FLASHATTN_DEVICE_CPU},
                                   {"sm80", FLASHATTN_BACKEND_SM80, FLASHATTN_DEVICE_CUDA},
                                   {"sm90", FLASHATTN_BACKEND_SM90, FLASHATTN_DEVICE_CUDA},
                                   {"rocm", FLASHATTN_BACKEND_ROCM, FLASHATTN_DEVICE_ROCM}};

static flashattn_error error;
static values host[TENSORS];

static void check(int32_t status) {
  if (status != FLASHATTN_OK) {
    fprintf(stderr, "flashattn: %s\n", error.message);
    exit(EXIT_FAILURE);
  }
}

static const backend* choose_backend(int argc, char** argv) {
  if (argc == 1) return &backends[0];
  for (size_t n = 1; argc == 3 && n < sizeof backends / sizeof *backends; n++) {
    if (strcmp(argv[1], backends[n].name) == 0) {
      check(flashattn_backend_probe(backends[n].code, 0, &error));
      check(flashattn_backend_load(backends[n].code, argv[2], &error));
      return &backends[n];
    }
  }
  fprintf(stderr, "usage: %s [sm80|sm90|rocm PLUG-IN]\n", argv[0]);
  exit(EXIT_FAILURE);
}

/* Describes packed memory as [batch, tokens, heads, head size]. */
static flashattn_tensor describe(void* data, int32_t device_type, int16_t type_bits) {
  flashattn_tensor tensor = {.data = data,
                             .capacity = (uint64_t)ELEMENTS * type_bits / 8,
                             .device_type = device_type,
                             .type_code = FLASHATTN_TYPE_FLOAT,
                             .type_bits = type_bits,
                             .rank = 4,
                             .shape = {1, TOKENS, HEADS, HEAD_SIZE},
                             .strides = {ELEMENTS, HEADS * HEAD_SIZE, HEAD_SIZE, 1}};
  return tensor;
}

/* Makes host[OUT] from host[Q], host[K] and host[V], in fp16 on the device. */
static void attend(const backend* chosen) {
  flashattn_stream* stream;
  check(flashattn_stream_create(chosen->code, 0, &stream, &error));

  flashattn_tensor on_host[TENSORS], on_device[TENSORS];
  for (int n = 0; n < TENSORS; n++) {
    on_host[n] = describe(host[n], FLASHATTN_DEVICE_CPU, 32);
    on_device[n] = describe(NULL, chosen->device_type, 16);
    check(flashattn_allocate(stream, on_device[n].capacity, &on_device[n].data, &error));
    if (n != OUT) check(flashattn_copy(stream, &on_device[n], &on_host[n], &error));
  }

  flashattn_attention_args args = {.size = sizeof args,
                                   .options = FLASHATTN_CAUSAL,
                                   .q = &on_device[Q],
                                   .k = &on_device[K],
                                   .v = &on_device[V],
                                   .out = &on_device[OUT]};
  flashattn_plan plan = {.size = sizeof plan};
  check(flashattn_attention_plan(stream, &args, &plan, &error));
  printf("Kernel: %s\n", plan.kernel);

  void* workspace;
  check(flashattn_allocate(stream, plan.workspace_bytes, &workspace, &error));
  check(flashattn_attention(stream, &args, workspace, plan.workspace_bytes, &error));
  check(flashattn_copy(stream, &on_host[OUT], &on_device[OUT], &error)); /* waits */

  check(flashattn_free(stream, workspace, &error));
  for (int n = 0; n < TENSORS; n++) check(flashattn_free(stream, on_device[n].data, &error));
  check(flashattn_stream_destroy(stream, &error));
}

/* How many channels of one query's output differ from the definition by more than fp16 explains. */
static int count_wrong(int query, int head) {
  double sum = 0, weighted[HEAD_SIZE] = {0};
  for (int key = 0; key <= query; key++) {
    double product = 0;
    for (int d = 0; d < HEAD_SIZE; d++) product += host[Q][query][head][d] * host[K][key][head][d];
    const double weight = exp(product / sqrt(HEAD_SIZE));
    sum += weight;
    for (int d = 0; d < HEAD_SIZE; d++) weighted[d] += weight * host[V][key][head][d];
  }
  int wrong = 0;
  for (int d = 0; d < HEAD_SIZE; d++) {
    wrong += !(fabs(host[OUT][query][head][d] - weighted[d] / sum) <= 1.0 / 1024);
  }
  return wrong;
}

int main(int argc, char** argv) {
  const backend* chosen = choose_backend(argc, argv);
  for (int n = Q; n <= V; n++) {
    for (int token = 0; token < TOKENS; token++) {
      for (int head = 0; head < HEADS; head++) {
        /* From -1 to 1, and exact in fp16. */
        for (int d = 0; d < HEAD_SIZE; d++) host[n][token][head][d] = rand() % 257 / 128.0f - 1;
      }
    }
  }

  attend(chosen);

  int wrong = 0;
  for (int query = 0; query < TOKENS; query++) {
    for (int head = 0; head < HEADS; head++) wrong += count_wrong(query, head);
  }
  printf("%d of %d outputs on %s are right\n", ELEMENTS - wrong, ELEMENTS, chosen->name);
  return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
