/* Keeps the Go runtime asleep when the library is loaded. workermain.c wakes it. */
SECTIONS {
	.go_ctor : {
		HIDDEN(go_ctor = .);
		KEEP(*go.o(.init_array))
	}
} INSERT BEFORE .init_array;
