/* commands.inc: the commands, in the order of the help. COMMAND(name, summary) runs command_name(),
 * which lives in name.c. */
#if SHOAL_CLUSTER
/* Serving */

/* Models */

/* Text */

#endif
/* Speed */

/* Correctness */
