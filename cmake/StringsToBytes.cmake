# cmake -DINPUT=a.proto -DOUTPUT=b.proto -P StringsToBytes.cmake
# protobuf-c cuts a `string` at its first NUL. A `bytes` field is the same on the wire, and counted.
file(READ ${INPUT} text)
string(REGEX REPLACE "([ \t\n{;])string([ \t]+[A-Za-z0-9_]+[ \t]*=)" "\\1bytes\\2" text "${text}")
if(text MATCHES "map<[^>]*string")
  message(FATAL_ERROR "${INPUT}: a map with strings cannot be rewritten; use repeated entries")
endif()
file(WRITE ${OUTPUT} "${text}")
