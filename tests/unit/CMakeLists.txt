# Each folder here tests the library of the same name, as one program: unit_FOLDER.
pkg_check_modules(CHECK REQUIRED IMPORTED_TARGET check)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(test_support PUBLIC SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(test_support PUBLIC PkgConfig::CHECK shoal_base)

foreach(folder IN LISTS folders)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.c)
  if(sources)
    add_executable(unit_${folder} ${sources})
    target_link_libraries(unit_${folder} PRIVATE test_support shoal_${folder})
    add_test(NAME unit_${folder} COMMAND unit_${folder})
  endif()
endforeach()
target_sources(unit_moe PRIVATE ${PROJECT_SOURCE_DIR}/bench/balance/zipf_pool.c)
target_sources(unit_worker PRIVATE engine/late_executor.c engine/mover.c engine/rig.c
               model/thread_group.c model/fake_exchange.c net/channel_pair.c net/raw_peer.c)

# The CUDA backend's tests run in the simulator, and may have kernels of their own.
file(GLOB sources CONFIGURE_DEPENDS cuda/*.c)
file(GLOB kernels CONFIGURE_DEPENDS cuda/*.cu)
add_executable(unit_cuda ${sources} engine/meddler.c engine/mover.c engine/rig.c engine/trial.c
               engine/late_executor.c model/folders.c model/reference_logits.c model/thread_group.c
               model/fake_exchange.c net/channel_pair.c worker/expert_rig.c)
add_simulated_kernels(unit_cuda ${kernels})
target_link_libraries(unit_cuda PRIVATE test_support shoal_worker)
set_target_properties(unit_cuda PROPERTIES GPU_BACKEND simulated)
add_test(NAME unit_cuda COMMAND unit_cuda)

# The registry's tests in tests/cluster run this, and find it beside the binary.
add_executable(registry-probe ../cluster/registry_probe.c)
target_link_libraries(registry-probe PRIVATE shoal_net)
set_target_properties(registry-probe PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# The AVX-512 sources again, over portable intrinsics, so that any AVX2 host can test them.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_simd_kernels(unit_kernels avx512_emulated avx512 -O1 -mavx2 -mfma -mf16c -Wno-psabi
                   -fno-sanitize=all -g0)
  target_compile_definitions(kernels_avx512_emulated PRIVATE SIMD_UNSPECIALISED
                             SIMD_EMULATION_HEADER="${CMAKE_CURRENT_SOURCE_DIR}/kernels/avx512_emulation.h")
endif()

# The stage `cuda` runs this, where the toolkit has NCCL.
if(SHOAL_HAS_CUDA AND SHOAL_NCCL_INCLUDE)
  find_library(SHOAL_NCCL_LIBRARY nccl HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
  if(SHOAL_NCCL_LIBRARY)
    add_executable(nccl-probe ../nccl/nccl_probe.c)
    target_link_libraries(nccl-probe PRIVATE backend_real ${SHOAL_NCCL_LIBRARY})
    set_target_properties(nccl-probe PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                          GPU_BACKEND real LINKER_LANGUAGE C)
  endif()
endif()
