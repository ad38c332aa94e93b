# The fuzz targets: under libFuzzer in the preset `fuzz`, and otherwise in a test that replays inputs.
add_library(fuzz_targets STATIC checkpoints.c input.c mutate.c sketch.c tokenizers.c)
target_link_libraries(fuzz_targets PUBLIC shoal_model shoal_text)

if(NOT SHOAL_FUZZ)
  add_executable(unit_fuzz test_replay.c)
  target_link_libraries(unit_fuzz PRIVATE fuzz_targets test_support)
  add_test(NAME unit_fuzz COMMAND unit_fuzz)
  return()
endif()

foreach(name IN ITEMS safetensors gguf tokenizer gguf_tokenizer)
  add_executable(fuzz_${name} entry.c)
  set(mutate mutate_json)
  if(name MATCHES gguf)
    set(mutate mutate_gguf)
  endif()
  target_compile_definitions(fuzz_${name} PRIVATE FUZZ_TARGET=fuzz_${name} FUZZ_MUTATE=${mutate})
  target_link_libraries(fuzz_${name} PRIVATE fuzz_targets)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
endforeach()

# No reader runs these, and instrumenting them would be most of the build.
foreach(isa IN ITEMS avx2 avx512 neon)
  if(TARGET kernels_${isa})
    target_compile_options(kernels_${isa} PRIVATE -fno-sanitize=all -g0)
  endif()
endforeach()
