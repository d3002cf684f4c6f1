/** Continuous batching: requests join and leave a cache while one decoding step is replayed. */
package org.flashattn.samples.batching;
