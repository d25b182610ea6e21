from callmodule._cli import main

main()
