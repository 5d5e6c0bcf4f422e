from planserve.cli import main

main()
