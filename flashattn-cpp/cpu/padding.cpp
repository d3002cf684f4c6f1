#include "common/padding.h"

#include "cpu/operations.h"

namespace flashattn::cpu {

void blank_padding(const Queue& /*queue*/, const Attention& a) {
  for (int entry = 0; entry < q_entries(a); ++entry) {
    const Range used = queries_in_use(a, entry);
    for (int i = 0; i < a.q_tokens - used.size(); ++i) {
      const int token = used.nth_outside(i);
      for (int head = 0; head < a.q_heads; ++head) {
        blank_statistics(a, entry, token, head);
        clear_row(a.out, entry, token, head, a.value_size);
      }
    }
  }
}

}  // namespace flashattn::cpu
