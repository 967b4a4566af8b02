/* The option's text in --help. It does not validate the plugin's arguments: only the worker judges a request. */
#include "plugin.h"

/* Returns what follows a key, such as "default=", in one argument, or NULL. */
static const char *value_of(const char *argument, const char *key)
{
	return strncasecmp(argument, key, strlen(key)) ? NULL : argument + strlen(key);
}

static const char *site_value(struct hook h, const char *key)
{
	for (int i = 0; i < h.ac; i++)
		if (value_of(h.av[i], key))
			return value_of(h.av[i], key);
	return NULL;
}

/* Finds "mps" in "shared,mps:n1", but not in "shared:mps1". */
static bool lists_mode(const char *value, const char *mode)
{
	const char *found = value ? strcasestr(value, mode) : NULL;

	return found && found < strchrnul(value, ':');
}

static bool lists_nothing(const char *value)
{
	return value && (strchr(":\r", *value) || lists_mode(value, "none"));
}

static bool any_node_allows(struct hook h, const char *mode)
{
	for (int i = 0; i < h.ac; i++)
		if (lists_mode(value_of(h.av[i], "node_allow="), mode))
			return true;
	return lists_mode(site_value(h, "allow=") ?: "shared,exclusive,prohibited", mode);
}

static bool any_node_allows_no_mode(struct hook h)
{
	for (int i = 0; i < h.ac; i++)
		if (lists_nothing(value_of(h.av[i], "node_allow=")))
			return true;
	return lists_nothing(site_value(h, "allow="));
}

/* Writes "<shared|mps>". */
void help_modes(struct hook h, char text[MAX_HELP])
{
	static const char *const modes[] = {"shared", "exclusive", "prohibited", "mps", NULL};
	char list[sizeof("|shared|exclusive|prohibited|mps")] = "";

	for (const char *const *mode = modes; *mode; mode++)
		if (any_node_allows(h, *mode))
			strcat(strcat(list, "|"), *mode);
	snprintf(text, MAX_HELP, "<%s>", *list ? list + 1 : "no mode is allowed");
}

static const char *default_words(struct hook h)
{
	const char *site = site_value(h, "default=");

	if (site_value(h, "node_default=") || site_value(h, "partition_default=") || any_node_allows_no_mode(h))
		return "depends on where the job runs";
	if (lists_mode(site, "shared"))
		return "is shared";
	if (lists_mode(site, "prohibited"))
		return "is prohibited";
	return lists_mode(site, "exclusive") ? "is exclusive" : "is the GPU's previous mode";
}

void help_usage(struct hook h, char text[MAX_HELP])
{
	snprintf(text, MAX_HELP, "Put the job's GPUs in this compute mode while it runs. Default %s", default_words(h));
}
