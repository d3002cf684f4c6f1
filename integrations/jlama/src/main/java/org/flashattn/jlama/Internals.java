package org.flashattn.jlama;

import com.github.tjake.jlama.model.AbstractModel;
import com.github.tjake.jlama.model.CausalSelfAttention;
import com.github.tjake.jlama.model.TransformerBlock;
import com.github.tjake.jlama.tensor.AbstractTensor;
import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.lang.reflect.Field;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.nio.FloatBuffer;
import java.util.Optional;
import java.util.Properties;

/** What Jlama keeps to itself. It has no hook for attention, so these go by reflection. */
final class Internals {
  static final String VERSION = "0.8.4";

  private static final String POM = "/META-INF/maven/com.github.tjake/jlama-core/pom.properties";

  /** Each kind of tensor has its buffer in a field of this name. */
  private static final ClassValue<Field> BUFFERS =
      new ClassValue<>() {
        @Override
        protected Field computeValue(Class<?> type) {
          return field(type, "b");
        }
      };

  private Internals() {}

  /** Another version may compute its attention differently, even if it has the same fields. */
  static void requireVersion() {
    Properties pom = new Properties();
    try (InputStream in = AbstractModel.class.getResourceAsStream(POM)) {
      if (in != null) {
        pom.load(in);
      }
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    }
    requireVersion(pom.getProperty("version", "of an unknown version, without " + POM));
  }

  static void requireVersion(String version) {
    if (!version.equals(VERSION)) {
      throw new IllegalStateException(
          "flashattn cannot serve Jlama " + version + "; expected " + VERSION);
    }
  }

  static TransformerBlock[] blocks(AbstractModel model) {
    return (TransformerBlock[]) get(field(AbstractModel.class, "transformerBlocks"), model);
  }

  static CausalSelfAttention attention(TransformerBlock block) {
    return (CausalSelfAttention) get(field(TransformerBlock.class, "attention"), block);
  }

  static void setAttention(TransformerBlock block, CausalSelfAttention attention) {
    try {
      field(TransformerBlock.class, "attention").set(block, attention);
    } catch (IllegalAccessException e) {
      throw changed(e);
    }
  }

  static int layer(CausalSelfAttention attention) {
    return (Integer) member(attention, "layerIndex");
  }

  static float scale(CausalSelfAttention attention) {
    return (Float) member(attention, "attentionScale");
  }

  /** The projection whose fields' names begin with {@code prefix}. */
  static Projection projection(CausalSelfAttention attention, String prefix) {
    return new Projection(
        (AbstractTensor<?, ?>) member(attention, prefix + "Weights"),
        ((Optional<?>) member(attention, prefix + "Bias"))
            .map(bias -> (AbstractTensor<?, ?>) bias));
  }

  static FloatBuffer buffer(AbstractTensor<?, ?> tensor) {
    return (FloatBuffer) get(BUFFERS.get(tensor.getClass()), tensor);
  }

  /** Returns a copy in the type in which the model multiplies. */
  static AbstractTensor<?, ?> asOperand(AbstractModel model, AbstractTensor<?, ?> tensor) {
    try {
      Method quantise =
          AbstractModel.class.getDeclaredMethod("maybeQuantize", AbstractTensor.class);
      quantise.setAccessible(true);
      return (AbstractTensor<?, ?>) quantise.invoke(model, tensor);
    } catch (InvocationTargetException e) {
      throw new IllegalStateException("Jlama could not quantise", e.getCause());
    } catch (ReflectiveOperationException e) {
      throw changed(e);
    }
  }

  private static Object member(CausalSelfAttention attention, String name) {
    return get(field(CausalSelfAttention.class, name), attention);
  }

  private static Field field(Class<?> type, String name) {
    try {
      Field field = type.getDeclaredField(name);
      field.setAccessible(true);
      return field;
    } catch (NoSuchFieldException e) {
      throw changed(e);
    }
  }

  private static Object get(Field field, Object owner) {
    try {
      return field.get(owner);
    } catch (IllegalAccessException e) {
      throw changed(e);
    }
  }

  private static IllegalStateException changed(ReflectiveOperationException e) {
    return new IllegalStateException("this Jlama differs from " + VERSION + ": " + e, e);
  }
}
