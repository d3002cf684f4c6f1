/**
 * Attention by its definition, in fp64, with the dropout mask and the number formats. It shares no
 * code with the library, whose results the tests and the samples compare with it.
 *
 * <p>The unit of work is a row: one head of one query. A row takes time linear in its keys, so a
 * few rows of a call of any size can be checked.
 *
 * <pre>{@code
 * Rows keys = Rows.packed(k, 128);
 * Rows values = Rows.packed(v, 128);
 * KeyRange seen = Window.CAUSAL.keysSeenFrom(i, length);
 * AttentionRow row = new Query(Rows.packed(q, 128).get(i), keys, seen).softcap(30).attend();
 * double[] out = row.output(values).value();
 * double[] dq = row.backward(values, out, dOut, 0).dq().value();
 * }</pre>
 */
package org.flashattn.testkit;
