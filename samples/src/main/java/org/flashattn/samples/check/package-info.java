/**
 * Holds results against the fp64 reference of {@code org.flashattn.testkit}. These classes choose
 * the rows to check, bring their tensors to the host, and say how much error is allowed.
 */
package org.flashattn.samples.check;
