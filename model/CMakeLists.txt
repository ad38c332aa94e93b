file(GLOB sources CONFIGURE_DEPENDS *.c quantise/*.c quantise/simd/*.c)
set(links shoal_kernels shoal_moe)
if(SHOAL_CLUSTER)
  file(GLOB_RECURSE loaders CONFIGURE_DEPENDS load/*.c export/*.c)
  list(APPEND sources ${loaders})
  list(APPEND links PkgConfig::PCRE2 PkgConfig::XXHASH)
endif()
shoal_library(model SOURCES ${sources} LINKS ${links})

# quantise/simd is compiled a second time for AVX2. Only that copy gets the flag.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  file(GLOB sources CONFIGURE_DEPENDS quantise/simd/*.c)
  add_library(quantise_avx2 OBJECT ${sources})
  target_include_directories(quantise_avx2 PRIVATE
                             $<TARGET_PROPERTY:shoal_model,INCLUDE_DIRECTORIES>)
  target_compile_options(quantise_avx2 PRIVATE -mavx2 -mtune=haswell)
  target_sources(shoal_model PRIVATE $<TARGET_OBJECTS:quantise_avx2>)
endif()
