file(GLOB sources CONFIGURE_DEPENDS *.c check/*.c cpu/*.c)
list(FILTER sources EXCLUDE REGEX "/without_[a-z]+\\.c$")
shoal_library(kernels SOURCES ${sources} LINKS shoal_base)

if(SHOAL_HAS_CUDA)
  file(GLOB sources CONFIGURE_DEPENDS cuda/*.c cuda/*.cu)
  add_library(backend_real STATIC ${sources})
  if(SHOAL_NCCL_INCLUDE)
    file(GLOB sources CONFIGURE_DEPENDS cuda/nccl/*.c)
    target_sources(backend_real PRIVATE ${sources})
    target_include_directories(backend_real SYSTEM PUBLIC ${SHOAL_NCCL_INCLUDE})
  else()
    target_sources(backend_real PRIVATE without_nccl.c)
  endif()
  target_compile_options(backend_real PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${SHOAL_NVCC_FLAGS}>")
  target_link_libraries(backend_real PUBLIC cuda_runtime shoal_kernels)
endif()
add_library(backend_absent STATIC without_cuda.c without_nccl.c)
target_link_libraries(backend_absent PUBLIC shoal_kernels)

# A program's property GPU_BACKEND picks what serves its GPU calls: real, simulated, or by default
# absent. The libraries in between are compiled once for all three.
foreach(backend IN ITEMS real simulated)
  target_link_libraries(shoal_kernels INTERFACE
    "$<$<STREQUAL:$<TARGET_PROPERTY:GPU_BACKEND>,${backend}>:backend_${backend}>")
endforeach()
target_link_libraries(shoal_kernels INTERFACE
                      "$<$<NOT:$<BOOL:$<TARGET_PROPERTY:GPU_BACKEND>>>:backend_absent>")

# add_simd_kernels(TARGET NAME ISA FLAGS...) compiles cpu/simd for one ISA into TARGET, as the
# table cpu_kernels_NAME. Only these files get the ISA's flags, so the binary starts anywhere.
function(add_simd_kernels target name isa)
  set(folder ${PROJECT_SOURCE_DIR}/kernels/cpu/simd)
  file(GLOB generic CONFIGURE_DEPENDS ${folder}/*_simd.c)
  add_library(kernels_${name} OBJECT ${generic} ${folder}/matmul_int_${isa}.c)
  target_include_directories(kernels_${name} PRIVATE
                             $<TARGET_PROPERTY:shoal_kernels,INCLUDE_DIRECTORIES>)
  target_compile_definitions(kernels_${name} PRIVATE SIMD_NAME=${name}
                             SIMD_HEADER="kernels/cpu/simd/vector_${isa}.h")
  target_compile_options(kernels_${name} PRIVATE -fno-stack-protector ${ARGN})
  if(SHOAL_SANITIZE AND CMAKE_C_COMPILER_ID STREQUAL "GNU")
    # At -O1 GCC otherwise emits no vzeroupper, and the scalar code that follows crawls on Intel.
    target_compile_options(kernels_${name} PRIVATE -fexpensive-optimizations)
  endif()
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

if(SHOAL_SANITIZE)
  # These have a copy for each layout or KV type, and each would take seconds to instrument.
  file(GLOB sources CONFIGURE_DEPENDS cpu/simd/matmul_int_*.c cpu/simd/matmul_decoded_simd.c
       cpu/simd/kv_simd.c)
  set_source_files_properties(${sources} PROPERTIES COMPILE_DEFINITIONS SIMD_UNSPECIALISED)
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_simd_kernels(shoal_kernels avx2 avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  add_simd_kernels(shoal_kernels avx512 avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl
                   -mavx512vnni -mfma -mf16c -mtune=haswell)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_simd_kernels(shoal_kernels neon neon -march=armv8.2-a+dotprod)
endif()
