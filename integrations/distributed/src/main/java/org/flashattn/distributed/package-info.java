/**
 * Attention over tokens that are sharded among several ranks, each with a device of its own. Start
 * with {@link org.flashattn.distributed.Group}.
 */
package org.flashattn.distributed;
