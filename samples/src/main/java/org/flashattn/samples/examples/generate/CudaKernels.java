package org.flashattn.samples.examples.generate;

import static org.bytedeco.cuda.global.cudart.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
import static org.bytedeco.cuda.global.cudart.cuLaunchKernelEx;
import static org.bytedeco.cuda.global.cudart.cuModuleGetFunction;
import static org.bytedeco.cuda.global.cudart.cuModuleLoadData;
import static org.bytedeco.cuda.global.cudart.cuModuleUnload;
import static org.bytedeco.cuda.global.cudart.cudaDevAttrComputeCapabilityMajor;
import static org.bytedeco.cuda.global.cudart.cudaDevAttrComputeCapabilityMinor;
import static org.bytedeco.cuda.global.cudart.cudaDeviceGetAttribute;
import static org.bytedeco.cuda.global.cudart.cudaSetDevice;
import static org.bytedeco.cuda.global.nvrtc.NVRTC_SUCCESS;
import static org.bytedeco.cuda.global.nvrtc.nvrtcCompileProgram;
import static org.bytedeco.cuda.global.nvrtc.nvrtcCreateProgram;
import static org.bytedeco.cuda.global.nvrtc.nvrtcDestroyProgram;
import static org.bytedeco.cuda.global.nvrtc.nvrtcGetCUBIN;
import static org.bytedeco.cuda.global.nvrtc.nvrtcGetCUBINSize;
import static org.bytedeco.cuda.global.nvrtc.nvrtcGetProgramLog;
import static org.bytedeco.cuda.global.nvrtc.nvrtcGetProgramLogSize;

import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import org.bytedeco.cuda.cudart.CUfunc_st;
import org.bytedeco.cuda.cudart.CUlaunchAttribute;
import org.bytedeco.cuda.cudart.CUlaunchConfig;
import org.bytedeco.cuda.cudart.CUmod_st;
import org.bytedeco.cuda.nvrtc._nvrtcProgram;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.LongPointer;
import org.bytedeco.javacpp.PointerPointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.javacpp.SizeTPointer;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.cuda.Cuda;

/** Compiles kernels.cu by NVRTC for a stream's GPU, and launches its kernels there. */
@SuppressWarnings("try") // A PointerScope frees the pointers that are made within it.
final class CudaKernels implements AutoCloseable {
  private static final String FILE = "kernels.cu";

  private final CUlaunchConfig config = new CUlaunchConfig();
  private final CUlaunchAttribute startsEarly = new CUlaunchAttribute();
  private final CUmod_st module = new CUmod_st();

  CudaKernels(DeviceStream on, DataType type) {
    int device = on.device().index();
    check("cudaSetDevice", cudaSetDevice(device));
    int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
    int minor = attribute(cudaDevAttrComputeCapabilityMinor, device);
    // From Hopper on, the kernels wait for their inputs themselves.
    startsEarly.id(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
    startsEarly.value().programmaticStreamSerializationAllowed(1);
    config.hStream(Cuda.stream(on)).gridDimZ(1).blockDimY(1).blockDimZ(1).sharedMemBytes(0);
    config.attrs(startsEarly).numAttrs(major >= 9 ? 1 : 0);
    try (PointerScope unused = new PointerScope()) {
      String number = type == DataType.FP32 ? "float" : "Bf16";
      BytePointer code = compile("-arch=sm_" + major + minor, "-DNUMBER=" + number);
      check("cuModuleLoadData", cuModuleLoadData(module, code));
    }
  }

  /** Each argument is the bits of an address, an integer or a float, in its low bytes. */
  void launch(String name, long blocksX, long blocksY, long threads, long... arguments) {
    try (PointerScope unused = new PointerScope()) {
      CUfunc_st kernel = new CUfunc_st();
      check("cuModuleGetFunction", cuModuleGetFunction(kernel, module, name));
      LongPointer values = new LongPointer(arguments);
      PointerPointer<LongPointer> each = new PointerPointer<>(arguments.length);
      for (int i = 0; i < arguments.length; i++) {
        each.put(i, values.getPointer(i));
      }
      config.gridDimX((int) blocksX).gridDimY((int) blocksY).blockDimX((int) threads);
      check(name, cuLaunchKernelEx(config, kernel, each, null));
    }
  }

  @Override
  public void close() {
    check("cuModuleUnload", cuModuleUnload(module));
  }

  private static BytePointer compile(String... options) {
    _nvrtcProgram program = new _nvrtcProgram();
    PointerPointer<?> none = null;
    BytePointer name = new BytePointer(FILE);
    check("nvrtcCreateProgram", nvrtcCreateProgram(program, source(), name, 0, none, none));
    try {
      SizeTPointer size = new SizeTPointer(1);
      int status = nvrtcCompileProgram(program, options.length, new PointerPointer<>(options));
      if (status != NVRTC_SUCCESS) {
        check("nvrtcGetProgramLogSize", nvrtcGetProgramLogSize(program, size));
        BytePointer log = new BytePointer(size.get());
        check("nvrtcGetProgramLog", nvrtcGetProgramLog(program, log));
        throw new IllegalStateException("NVRTC: " + log.getString().trim());
      }
      check("nvrtcGetCUBINSize", nvrtcGetCUBINSize(program, size));
      BytePointer code = new BytePointer(size.get());
      check("nvrtcGetCUBIN", nvrtcGetCUBIN(program, code));
      return code;
    } finally {
      nvrtcDestroyProgram(program);
    }
  }

  private static BytePointer source() {
    try (InputStream file = CudaKernels.class.getResourceAsStream(FILE)) {
      return new BytePointer(new String(file.readAllBytes(), StandardCharsets.UTF_8));
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    }
  }

  private static int attribute(int which, int device) {
    int[] value = {0};
    check("cudaDeviceGetAttribute", cudaDeviceGetAttribute(value, which, device));
    return value[0];
  }

  /** The runtime, the driver and NVRTC all give 0 for success. */
  private static void check(String function, int status) {
    if (status != 0) {
      throw new IllegalStateException(function + " failed with CUDA's status " + status);
    }
  }
}
