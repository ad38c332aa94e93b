/* grpc_generate.h: the handlers of Generate and Complete. Their context is the coordinator. */
#pragma once

#include "net/rpc_server.h"

rpc_handler grpc_generate;
rpc_handler grpc_complete;
