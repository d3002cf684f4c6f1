package org.flashattn.samples.tools.bench;

import java.util.Map;

/**
 * What a row measured.
 *
 * @param name the row's name
 * @param millis the time of one call
 * @param work what one call does
 * @param figures further fields for the JSON
 * @param remark further words for the table
 */
record Result(String name, double millis, Work work, Map<String, Object> figures, String remark) {}
