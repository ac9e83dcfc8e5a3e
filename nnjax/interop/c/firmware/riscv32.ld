/* QEMU's virt, which has only RAM. */
MEMORY {
  VECTORS (rx) : ORIGIN = 0x80000000, LENGTH = 1K
  FLASH (rx) : ORIGIN = 0x80000400, LENGTH = 65535K
  RAM (rw) : ORIGIN = 0x84000000, LENGTH = 64M
}
INCLUDE sections.ld
