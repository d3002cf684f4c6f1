package org.flashattn.samples.bench;

import java.util.Map;

/**
 * What a row measured.
 *
 * @param name the row's name
 * @param millis the time of one call
 * @param flops the work of one call, or 0 if the row has no rate
 * @param figures further fields for the JSON
 * @param remark further words for the table
 */
record Result(
    String name, double millis, double flops, Map<String, Object> figures, String remark) {}
