/** What several of the library's packages share. It is no part of the API. */
package org.flashattn.internal;
