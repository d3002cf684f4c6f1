package org.flashattn;

import static java.lang.invoke.MethodType.methodType;

import java.lang.invoke.MethodHandle;
import java.lang.invoke.MethodHandles;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.lang.reflect.Proxy;
import java.nio.Buffer;
import java.util.function.Consumer;

/**
 * What we need of {@code java.lang.foreign}, for code that is compiled against JDK 17. Segments and
 * scopes are plain objects here. The methods are only for a JDK where it {@link #IS_AVAILABLE}.
 */
final class Foreign {
  static final boolean IS_AVAILABLE = Runtime.version().feature() >= 22;

  private static final Class<?> SEGMENT = type("MemorySegment");
  private static final Class<?> ARENA = type("Arena");
  // A prepared call uses these two, so they must not allocate, as reflection does.
  private static final MethodHandle IS_ALIVE = test(type("MemorySegment$Scope"), "isAlive");
  private static final MethodHandle IS_ACCESSIBLE_BY =
      test(SEGMENT, "isAccessibleBy", Thread.class);

  private Foreign() {}

  static Object ofBuffer(Buffer buffer) {
    return invoke(method("ofBuffer", Buffer.class), null, buffer);
  }

  static Object scope(Object segment) {
    return invoke(method("scope"), segment);
  }

  static long address(Object segment) {
    return (Long) invoke(method("address"), segment);
  }

  static long byteSize(Object segment) {
    return (Long) invoke(method("byteSize"), segment);
  }

  static boolean isNative(Object segment) {
    return (Boolean) invoke(method("isNative"), segment);
  }

  static boolean isReadOnly(Object segment) {
    return (Boolean) invoke(method("isReadOnly"), segment);
  }

  static boolean isAlive(Object scope) {
    try {
      return (boolean) IS_ALIVE.invokeExact(scope);
    } catch (Throwable e) {
      throw new LinkageError("Scope.isAlive failed", e);
    }
  }

  static boolean isAccessibleBy(Object segment, Thread thread) {
    try {
      return (boolean) IS_ACCESSIBLE_BY.invokeExact(segment, (Object) thread);
    } catch (Throwable e) {
      throw new LinkageError("MemorySegment.isAccessibleBy failed", e);
    }
  }

  /**
   * Has a scope's arena run an action as it closes.
   *
   * @throws IllegalStateException if it is closed already
   */
  static void onClose(Object scope, Runnable action) {
    // reinterpret asks an arena for nothing but its scope.
    Object arena =
        Proxy.newProxyInstance(null, new Class<?>[] {ARENA}, (proxy, method, arguments) -> scope);
    Consumer<Object> cleanup = segment -> action.run();
    Object empty = invoke(method("ofAddress", long.class), null, 0L);
    invoke(method("reinterpret", ARENA, Consumer.class), empty, arena, cleanup);
  }

  private static Class<?> type(String name) {
    try {
      return IS_AVAILABLE ? Class.forName("java.lang.foreign." + name) : null;
    } catch (ClassNotFoundException e) {
      throw new LinkageError(name + " is missing", e);
    }
  }

  /** A method that returns a boolean, with every parameter taken as an object. */
  private static MethodHandle test(Class<?> owner, String name, Class<?>... parameters) {
    if (!IS_AVAILABLE) {
      return null;
    }
    try {
      MethodHandle handle =
          MethodHandles.publicLookup()
              .findVirtual(owner, name, methodType(boolean.class, parameters));
      return handle.asType(handle.type().erase());
    } catch (ReflectiveOperationException e) {
      throw new LinkageError(name + " is missing", e);
    }
  }

  private static Method method(String name, Class<?>... parameters) {
    try {
      return SEGMENT.getMethod(name, parameters);
    } catch (NoSuchMethodException e) {
      throw new LinkageError(name + " is missing", e);
    }
  }

  private static Object invoke(Method method, Object segment, Object... arguments) {
    try {
      return method.invoke(segment, arguments);
    } catch (ReflectiveOperationException e) {
      if (e instanceof InvocationTargetException
          && e.getCause() instanceof RuntimeException cause) {
        throw cause;
      }
      throw new LinkageError(method + " failed", e);
    }
  }
}
