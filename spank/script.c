/*
 * Sees whether a batch script may have "#SBATCH --gpu_cmode", which PySlurm and slurmrestd drop. If so, the worker
 * reads the script properly.
 */
#include "plugin.h"

#include <sys/stat.h>

#define MAX_SCRIPT (1 << 20)

static bool starts_with(const char *text, const char *start)
{
	return !strncmp(text, start, strlen(start));
}

/* sbatch stops at the first command, and accepts a shortened option such as --gpu_c. */
static bool names_option(char *text)
{
	for (char *line; (line = strsep(&text, "\n"));) {
		char first = line[strspn(line, " \t\r\v\f")];

		if (first && first != '#')
			return false;
		if (!starts_with(line, "#SBATCH") && !starts_with(line, "#SLURM"))
			continue;
		if (strstr(line, "--gpu_") || strstr(line, "--gpu-c"))
			return true;
	}
	return false;
}

/* Returns the path of the spooled script, or NULL. */
const char *script_with_option(struct hook h)
{
	char **argv = NULL, *text = NULL;
	struct stat info;
	bool named = false;
	int argc = 0, fd;

	spank_get_item(h.sp, S_JOB_ARGV, &argc, &argv);
	if (argc < 1 || (fd = open(argv[0], O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC)) < 0)
		return NULL;
	if (!fstat(fd, &info) && S_ISREG(info.st_mode))
		text = calloc(MAX_SCRIPT + 1, 1);
	if (text && read(fd, text, MAX_SCRIPT) > 0)
		named = names_option(text);
	free(text);
	close(fd);
	return named ? argv[0] : NULL;
}
