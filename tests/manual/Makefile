# Stands for the reader's C project in the manual's recipes. It builds on the system's rdma-core.
.PHONY: check
.ONESHELL:
.SHELLFLAGS = -ec

hello: user/capi/examples/hello.c
	$(CC) -o $@ $< -libverbs -lrdmacm

check: hello
	./hello 7471 >received &
	until grep -qs listening received; do kill -0 $$!; sleep 0.05; done
	./hello 7471 127.0.0.1 checked
	wait $$!
	grep -x checked received
