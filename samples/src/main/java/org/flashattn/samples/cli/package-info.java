/** What the commands share: the choice of device, and the wording of sizes and failures. */
package org.flashattn.samples.cli;
