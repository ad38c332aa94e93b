# Generates C from the .proto files. shoal/v1/a.proto is included as "proto/shoal/v1/a.pb-c.h",
# and every `string` field in it is a ProtobufCBinaryData.
find_program(PROTOC protoc REQUIRED)
find_program(PROTOC_GEN_C protoc-gen-c REQUIRED)
# Debian 13 has no grpc-proto package, but golang-google-grpc-dev carries the same files.
find_path(GRPC_PROTO_DIR grpc/health/v1/health.proto REQUIRED PATH_SUFFIXES share/grpc-proto
          share/gocode/src/google.golang.org/grpc/debian/missing-sources/grpc/grpc-proto/master)

set(generated ${PROJECT_BINARY_DIR}/generated/proto)
set(scripts ${PROJECT_SOURCE_DIR}/cmake)
file(GLOB_RECURSE own_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} shoal/*.proto)
set(standard_files grpc/health/v1/health.proto grpc/reflection/v1/reflection.proto)
# The same on the wire as v1, whose C serves both.
set(old_reflection grpc/reflection/v1alpha/reflection.proto)
set(compiled_files ${own_files} ${standard_files} descriptor_outline.proto)

foreach(file IN LISTS compiled_files)
  set(original ${CMAKE_CURRENT_SOURCE_DIR}/${file})
  if(file IN_LIST standard_files)
    set(original ${GRPC_PROTO_DIR}/${file})
  endif()
  add_custom_command(
    OUTPUT ${generated}/${file}
    COMMAND ${CMAKE_COMMAND} -DINPUT=${original} -DOUTPUT=${generated}/${file}
            -P ${scripts}/StringsToBytes.cmake
    DEPENDS ${original} ${scripts}/StringsToBytes.cmake
    VERBATIM)
  string(REGEX REPLACE "\\.proto$" ".pb-c" stem ${generated}/${file})
  list(APPEND originals ${original})
  list(APPEND copies ${generated}/${file})
  list(APPEND sources ${stem}.c ${stem}.h)
endforeach()

add_custom_command(
  OUTPUT ${sources}
  COMMAND ${PROTOC} --plugin=protoc-gen-c=${PROTOC_GEN_C} -I${generated} --c_out=${generated}
          ${copies}
  DEPENDS ${copies}
  COMMENT "Generating C from the .proto files"
  VERBATIM)

add_custom_command(
  OUTPUT ${generated}/descriptor_set.c
  BYPRODUCTS ${generated}/descriptor_set.bin
  COMMAND ${PROTOC} -I${CMAKE_CURRENT_SOURCE_DIR} -I${GRPC_PROTO_DIR} --include_imports
          --descriptor_set_out=${generated}/descriptor_set.bin
          ${own_files} ${standard_files} ${old_reflection}
  COMMAND ${CMAKE_COMMAND} -DINPUT=${generated}/descriptor_set.bin
          -DOUTPUT=${generated}/descriptor_set.c -P ${scripts}/EmbedDescriptorSet.cmake
  DEPENDS ${originals} ${copies} ${scripts}/EmbedDescriptorSet.cmake
  COMMENT "Embedding the descriptors for reflection"
  VERBATIM)

shoal_library(proto SOURCES ${sources} ${generated}/descriptor_set.c LINKS PkgConfig::PROTOBUF_C)
# The second is how generated files include one another.
target_include_directories(shoal_proto SYSTEM PUBLIC ${PROJECT_BINARY_DIR}/generated ${generated})
