/* commands.inc: the commands, in the order of the help. COMMAND(name, summary) runs command_name(),
 * which lives in name.c. SUBCOMMAND(group, name, summary) is typed as two words, and runs
 * command_group_name(). A command that shares its name with a group comes just before it. */
#if SHOAL_CLUSTER
/* Serving */
COMMAND(serve, "Serve a model over gRPC on this host")
COMMAND(coordinator, "Run one of a cluster's coordinators, which clients talk to")
COMMAND(worker, "Run one of a cluster's workers, which hold the models")
COMMAND(generate, "Continue a prompt on a running server")

/* Administration */
COMMAND(status, "Show a cluster's coordinators, models and workers")
COMMAND(requests, "List the running requests, or explain one")
COMMAND(events, "Show what has happened to a cluster lately")
COMMAND(experts, "Show where the experts of a mixture are, and their load")
COMMAND(cancel, "End a running request")
COMMAND(migrate, "Move a running request to another worker")
COMMAND(drain, "Move all work off a worker, and keep it off")
COMMAND(undrain, "Let a drained worker take work again")

/* The KV cache */
COMMAND(cache, "Show the size, hit rate and traffic of each tier of the KV cache")
SUBCOMMAND(cache, top, "List the prefixes that are reused most")
SUBCOMMAND(cache, flush, "Drop cached blocks")
SUBCOMMAND(cache, pin, "Keep a prompt's blocks on every replica")
SUBCOMMAND(cache, pins, "List the pinned prompts")
SUBCOMMAND(cache, unpin, "Let a pinned prompt be evicted again")

/* Models */
SUBCOMMAND(model, add, "Have a cluster serve a model, or change or replace one")
SUBCOMMAND(model, list, "List the models of a cluster")
SUBCOMMAND(model, remove, "Stop serving a model, once its streams have ended")
COMMAND(plan, "Size a model from its config, and recommend how to split it over workers")
COMMAND(quantize, "Write a model as a quantised GGUF file")
COMMAND(pull, "Download or refresh a model, and print its folder")

/* Text */
COMMAND(tokenize, "Print the token ids of a text")
COMMAND(perplexity, "Measure how well a model predicts a text")

#endif
/* Speed */
COMMAND(bench, "Time prefill and decoding")

/* Correctness */
COMMAND(selftest, "Check that this host computes the same bits as every other")
