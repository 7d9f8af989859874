# Stands for the reader's C project in the manual's recipes. It builds on the system's rdma-core.
.PHONY: check
.ONESHELL:
.SHELLFLAGS = -ec

hello: user/capi/examples/hello.c
	$(CC) -o $@ $< -libverbs -lrdmacm

check: hello
	./hello 7471 >received &
	sleep 1
	./hello 7471 127.0.0.1 checked
	wait $$!
	grep -x checked received
