package org.flashattn.samples.layer;

/**
 * How far an output lies from its fp64 value: the length of the difference over that of the value.
 *
 * @param overall over all heads together
 * @param worstHead the largest for one head
 */
public record Deviation(double overall, double worstHead) {}
