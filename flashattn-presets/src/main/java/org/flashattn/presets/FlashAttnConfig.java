package org.flashattn.presets;

import org.bytedeco.javacpp.annotation.NoException;
import org.bytedeco.javacpp.annotation.Platform;
import org.bytedeco.javacpp.annotation.Properties;
import org.bytedeco.javacpp.tools.Info;
import org.bytedeco.javacpp.tools.InfoMap;
import org.bytedeco.javacpp.tools.InfoMapper;

/** Tells JavaCPP how to turn {@code flashattn.h} into the package {@code org.flashattn.peer}. */
@Properties(
    value = @Platform(include = "flashattn.h", link = "flashattn"),
    target = "org.flashattn.peer",
    global = "org.flashattn.peer.FlashAttn")
@NoException
public class FlashAttnConfig implements InfoMapper {
  /** Called by JavaCPP. */
  public FlashAttnConfig() {}

  @Override
  public void map(InfoMap infoMap) {
    infoMap.put(new Info("FLASHATTN_API").cppTypes().annotations());
  }
}
