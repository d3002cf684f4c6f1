package org.flashattn.samples.check;

import java.util.BitSet;
import org.flashattn.testkit.Rows;

/** Where a layer's keys and values lie, and how a check reads them. */
public interface KeyStore {
  /** Returns one head's keys, of which only the wanted ones may be read. */
  Rows keys(int sequence, int keyHead, BitSet wanted);

  /** As {@link #keys}, for the values. */
  Rows values(int sequence, int keyHead, BitSet wanted);

  /** Returns the size of k's second axis: a page, or without pages a whole sequence. */
  int pageSize();

  /** Returns a key's place on k's first two axes, taken as one. */
  int slotOf(int sequence, int key);
}
